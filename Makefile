PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
# Two lanes, which tests/conftest.py lays out.
ARGS ?= -n 2 --dist loadgroup

# For test-upstream. vLLM has no release candidates of vllm-omni's.
VERSION ?= 0.30.0
# Optionally a date, after which no package may have been published.
AS_OF ?=
UPSTREAM := .upstream/$(VERSION)
UPSTREAM_TESTS ?= tests/unit/diffusion/test_patches.py tests/e2e/pipelines/test_families.py \
	tests/e2e/server/test_weight_sync.py tests/e2e/server/test_lifecycle.py

# For test-trainer. docs/reference/verl.md gives the reason for each version.
TRAINER := .upstream/trainer
VERL ?= https://github.com/verl-project/verl/archive/8a694930275061f52ebd538c906ef8819af56dbd.tar.gz
VERL_OMNI ?= https://github.com/verl-project/verl-omni/archive/a1139bafffb5b9711f0a6b6edff8ecaa60bfff30.tar.gz
TRAINER_TESTS ?= tests/e2e/verl/test_trainer.py tests/e2e/verl/test_token_trainers.py

.PHONY: install demo test test-upstream test-trainer lint docs lock

install: .venv/installed

demo: install
	$(BIN)/omni-rollout demo

test: install .venv/browser
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest $(ARGS)

test-upstream: | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(UPSTREAM)
	$(UV) pip install --quiet --no-config --python $(UPSTREAM) --editable . hypothesis pytest pytest-timeout pytest-xdist \
		soundfile imageio-ffmpeg $(if $(AS_OF),--exclude-newer $(AS_OF)) vllm==$(firstword $(subst rc, ,$(VERSION))) vllm-omni==$(VERSION)
	OMP_WAIT_POLICY=PASSIVE $(UPSTREAM)/bin/pytest $(UPSTREAM_TESTS) $(ARGS)

test-trainer: install $(TRAINER)/installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest $(TRAINER_TESTS) --trainer-python $(CURDIR)/$(TRAINER)/bin/python

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/python docs/tables.py --check

docs: install
	$(BIN)/python docs/tables.py

lock: $(UV)
	$(UV) pip compile --quiet --no-header --no-annotate --python-version 3.11 --extra engine --extra dev pyproject.toml -o requirements.lock

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv

.venv/installed: pyproject.toml requirements.lock | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraint requirements.lock --editable '.[engine,dev]'
	touch $@

$(TRAINER)/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(TRAINER)
	printf '%s\n' transformers==5.14.1 'accelerate>=1.14.0' > $(TRAINER)/overrides.txt
	$(UV) pip install --quiet --no-config --python $(TRAINER) --compile-bytecode --override $(TRAINER)/overrides.txt \
		--editable '.[engine]' 'peft==0.20.*' qwen-vl-utils qwen-omni-utils Levenshtein \
		'verl @ $(VERL)' 'verl-omni @ $(VERL_OMNI)'
	touch $@

# The report is tested in a real browser.
.venv/browser: | .venv/installed
	@command -v chromium || command -v chromium-browser || command -v google-chrome \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -qq -y chromium >/dev/null; } \
		|| echo "Install chromium to run the report's browser tests."
	touch $@
