name: Bug report
description: A wrong result, a hang, a crash, or an error that does not say what to do
body:
  - type: textarea
    id: what
    attributes:
      label: What happened, and what did you expect?
      description: Give the command, the error, and the last lines of the log that start with `omni_rollout`.
    validations:
      required: true
  - type: textarea
    id: selftest
    attributes:
      label: selftest.json
      description: >-
        On the machine that fails, run `omni-rollout selftest --config YOUR_CONFIG --json selftest.json`, and attach
        that file. It has your versions, your device and your config, so first remove any path that is private.
        For a token policy, paste the output of `omni-rollout doctor` instead.
    validations:
      required: true
  - type: input
    id: version
    attributes:
      label: The output of `omni-rollout --version`, and your trainer's version
    validations:
      required: true
