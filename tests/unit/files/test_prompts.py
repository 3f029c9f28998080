import base64
import csv
import datetime
import functools
import io
import json
import subprocess
import sys
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import soundfile
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from omni_rollout.base.errors import InputError
from omni_rollout.cli.prompts import prompts
from omni_rollout.files.prompts import PromptOptions, PromptRow, read_prompts
from tests.sounds import sound

PROMPTS = ['a café, "open"; late', "NA", "007", "猫"]
CSV = 'id,prompt\n1,"a café, ""open""; late"\n2,NA\n3,007\n4,猫\n'
RECORDS = [{"id": number, "prompt": prompt} for number, prompt in enumerate(PROMPTS)]
CLEAN = {
    "p.txt": "\n".join(PROMPTS) + "\n",
    "p.csv": CSV,
    "p.tsv": "id\tprompt\n" + "".join(f"1\t{prompt}\n" for prompt in PROMPTS),
    "p.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "p.jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
}
quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(name, content, **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_prompts(folder / name, PromptOptions(**options)))

    return read


def texts(rows):
    return [row.prompt for row in rows]


def parquet(records):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), data)
    return data.getvalue()


@pytest.mark.parametrize("name", CLEAN)
def test_encodings_line_ends_and_blank_lines_change_nothing(read, name):
    for mark, encoding in [
        ("", "utf-8"),
        *(("\ufeff", each) for each in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")),
    ]:
        for line_end in ("\n", "\r\n", "\r", "\n\n", "\n  \n"):
            assert texts(read(name, (mark + CLEAN[name].replace("\n", line_end)).encode(encoding))) == PROMPTS


@pytest.mark.parametrize("header", ["prompt", "prompts", "Text", "prompt,"])
def test_a_prompt_that_reads_like_a_heading_is_kept(read, header):
    written = ["a fox", "prompt", "prompts", "text", "Text", "a boat"]
    assert texts(read("p.csv", "\n".join([header, *written]))) == written


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("p.csv", CSV.replace("prompt", heading)) for heading in (" Prompt ", "text", "Caption", '"PROMPT"')),
        ("p.csv", 'id;prompt\n1;"a café, ""open""; late"\n;\n2;NA\n3;007\n4;猫'),
        ("p.csv", "My export, 2026\n\n" + CSV),
        ("p.csv", "Prompts,\n,\n" + CSV),
        ("p.csv", "sep=,\n" + CSV.replace("\n", ",\n")),
        ("p.csv", CSV.replace("3,007", "id,prompt\n3,007")),
        ("p.csv", "prompts\n" + CLEAN["p.txt"]),
        ("p.csv", CLEAN["p.tsv"]),
        ("p.txt", CLEAN["p.tsv"]),
        ("P.CSV", CSV),
        *((name, f"```{name[2:]}\n{content}\n```") for name, content in CLEAN.items()),
        ("p.md", "| id | prompt |\n|---|:--|\n" + "".join(f"| 1 | {prompt} |\n" for prompt in PROMPTS)),
        ("p", CSV),
        ("p", CLEAN["p.jsonl"]),
        ("p.json", CLEAN["p.jsonl"]),
        ("p.jsonl", CLEAN["p.json"]),
        ("p.json", json.dumps(PROMPTS)),
        ("p.json", json.dumps({"prompts": PROMPTS})),
        ("p.json", json.dumps({"version": 1, "data": RECORDS})),
        ("p.json", json.dumps({"prompts": RECORDS})),
        ("p.json", json.dumps({f"id{record['id']}": record for record in RECORDS})),
        ("p.json", json.dumps({"prompt": dict(enumerate(PROMPTS)), "id": dict(enumerate("abcd"))})),
        ("p.json", json.dumps(RECORDS)[:-1] + ",]"),
        ("p.parquet", parquet(RECORDS)),
        ("p.bin", parquet(RECORDS)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_layouts(read, name, content):
    assert texts(read(name, content)) == PROMPTS


def test_a_prompt_is_always_text(read):
    assert texts(read("p.jsonl", '{"prompt": 1.50}\n{"prompt": 7}\n{"prompt": true}')) == ["1.50", "7", "true"]
    assert texts(read("p.txt", '# 1 dad\n"quoted"\nnull\na\u2028b')) == ["# 1 dad", '"quoted"', "null", "a\u2028b"]


def test_other_columns_travel(read):
    rows = read("p.csv", 'Prompt,Negative Prompt,text,tag,tag\na,blurry,007,x,y\nb,,,\nc," "')
    assert rows[0] == PromptRow("a", "blurry", extra={"text": "007", "tag": "x", "tag_5": "y"})
    assert [row.negative_prompt for row in rows] == ["blurry", None, " "]
    (row,) = read("p.jsonl", '{"prompt": "a", "score": NaN, "seed": 18446744073709551615, "include": [{"n": 0.5}]}')
    assert row.extra == {"score": None, "seed": 2**64 - 1, "include": [{"n": 0.5}]}


def test_verl_omni_rows(read):
    chat = [{"role": "system", "content": "Describe the image:"}, {"role": "user", "content": "<image>make it red"}]
    negative = [{"role": "user", "content": " "}]
    extra = {"reward_model": {"ground_truth": "red"}, "extra_info": {"index": 3}}
    record = {"prompt": chat, "negative_prompt": negative, "images": [{"bytes": b"PNG", "path": "gone.png"}], **extra}
    (row,) = read("p.parquet", parquet([record | {"day": datetime.date(2026, 1, 2), "blob": b"\xff"}]))
    assert row == PromptRow(
        "make it red", " ", chat, negative, (b"PNG",), extra | {"day": "2026-01-02", "blob": "/w=="}
    )


def test_images_are_found_from_the_file(tmp_path, monkeypatch):
    image = tmp_path / "set" / "in" / "a.png"
    image.parent.mkdir(parents=True)
    image.touch()
    parts = [{"type": "image", "image": "in/a.png"}, {"type": "text", "text": "c"}]
    records = [
        {"prompt": "a", "image": "in/a.png"},
        {"prompt": "b", "images": [str(image), "data:image/png;base64," + base64.b64encode(b"PNG").decode()]},
        {"prompt": [{"role": "user", "content": parts}]},
    ]
    (tmp_path / "set" / "p.json").write_text(json.dumps(records))
    monkeypatch.chdir(tmp_path)
    rows = [(row.prompt, row.images) for row in read_prompts("set/p.json")]
    assert rows == [("a", (image,)), ("b", (image, b"PNG")), ("c", (image,))]


@pytest.mark.parametrize(
    ("name", "content", "message", "option", "expected"),
    [
        ("p.csv", "text,caption\na,b", "'text' and 'caption'.*--column", {"column": "Caption"}, ["b"]),
        ("p.csv", "id;idea\n1;a", "'id', 'idea'.*--column", {"column": "idea"}, ["a"]),
        ("p.csv", "idea,flaw\na,text\nb,blur", "'idea', 'flaw'", {"column": "idea"}, ["a", "b"]),
        ("p.csv", "1,a\n2,b", "--no-header", {"header": False, "column": "2"}, ["a", "b"]),
        ("p.csv", "id:prompt\n1:a", "no prompt column", {"delimiter": ":"}, ["a"]),
        ("p.csv", "id,prompt\n1,\n2,b", "line 2.*--skip-empty", {"skip_empty": True}, ["b"]),
        ("p.tsv", 'prompt\tid\n"Hi" on a mug\t1', "line 2.*--no-quotes", {"quotes": False}, ['"Hi" on a mug']),
        ("p.txt", "a\ncafé".encode("cp1252"), "line 2.*--encoding", {"encoding": "cp1252"}, ["a", "café"]),
        ("p.txt", "a\nb".encode("utf-32-le"), "line 1.*--encoding", {"encoding": "utf-32-le"}, ["a", "b"]),
        ("p.txt", "a\nb".encode("utf-16-le"), "line 1.*--encoding", {"encoding": "utf-16-le"}, ["a", "b"]),
        ("p.txt", "一 a".encode("utf-16-le"), "line 1.*--encoding", {"encoding": "utf-16-le"}, ["一 a"]),
        ("p.csv", "a fox\ntext\na boat", "--no-header", {"header": False}, ["a fox", "text", "a boat"]),
        ("p.txt", "id,prompt\n1,a", "--format csv or --format text", {"format": "csv"}, ["a"]),
        ("p.txt", '{"scene": "a"}', "--format json or --format text", {"format": "text"}, ['{"scene": "a"}']),
        ("p.csv", "prompt,image\na,out.png", "line 2.*out.png.*--image-column", {"image_column": ""}, ["a"]),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(read, name, content, message, option, expected):
    with pytest.raises(InputError, match=message):
        read(name, content)
    assert texts(read(name, content, **option)) == expected


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("p.txt", "\n \n", {}, "holds no prompts"),
        ("p.csv", "id,prompt\n", {}, "holds no prompts"),
        ("p.csv", "id,prompt\n1,a, b", {}, "line 2 has 3 cells"),
        ("p.csv", 'id,prompt\n1,"a\n2,b', {}, "line 2 .*quote"),
        ("p.csv", "prompt,prompt\na,b", {}, "two columns"),
        ("p.csv", CSV, {"column": "promt"}, "did you mean 'prompt'"),
        ("p.csv", CSV, {"negative_column": "bad"}, "no column 'bad'"),
        ("p.csv", CSV, {"encoding": "klingon"}, "unknown encoding: klingon"),
        ("p.csv", CSV, {"delimiter": ";;"}, "--delimiter"),
        ("p.csv", CSV, {"format": "xml"}, "--format must be"),
        ("p.txt", "a\n\ufeffb", {}, "line 2 begins with a byte-order mark"),
        ("p.txt", "a\n\x1a", {}, "line 2 holds a Ctrl-Z"),
        ("p.jsonl", '// by hand\n{"prompt": "a"}', {}, "line 1 is not valid JSON: .*// by hand"),
        ("p.csv", "prompt,image\na,in\\a.png", {}, "write its path with /"),
        ("p.xlsx", b"PK\x03\x04", {}, "spreadsheet"),
        ("p.txt", b"\x01\x00\x00\x00\x00\x00\x00\x00abcdefgh", {}, "NUL"),
        ("p.txt", "a".encode("utf-16") + b"b", {}, "not valid utf-16"),
        ("p.txt", "x" * 200_000, {}, "line 1: the prompt has 200,000 characters"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": b}', {}, "line 3 is not valid JSON"),
        ("p.jsonl", '{"prompt": "a"}\n{"caption": "b"}', {}, "line 2: no column 'prompt'"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', {}, "appears twice"),
        ("p.jsonl", '{"prompt": "\\ud83d"}', {}, "not valid Unicode"),
        ("p.json", '["a", "b"', {}, "after item 2, without a closing"),
        ("p.json", "[" * 5000, {}, "not valid JSON"),
        ("p.json", '[{"prompt": {"en": "a"}}]', {}, "item 1.*must be text"),
        ("p.json", json.dumps({"train": RECORDS, "test": RECORDS}), {}, "both 'train' and 'test'"),
        ("p.json", '[{"prompt": "a", "image": "https://example.com/a.png"}]', {}, "is a URL"),
        ("p.parquet", parquet(RECORDS)[:-20], {}, "not a readable Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_refusals(read, name, content, options, message):
    with pytest.raises(InputError, match=message) as caught:
        read(name, content, **options)
    assert caught.value.field.endswith(name)


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        next(read_prompts(tmp_path / "p.txt"))


@pytest.mark.parametrize(
    ("name", "head", "row"),
    [("p.txt", "", "{}\n"), ("p.csv", "id,prompt\n", "1,{}\n"), ("p.json", "[", '{{"prompt": "{}", \n"n": 1.5}},\n')],
)
def test_large_files_stream(tmp_path, name, head, row):
    prompt = "x" * 4001
    (tmp_path / name).write_text(head + row.format(prompt) * 1000 + ("]" if head == "[" else ""))
    tracemalloc.start()
    try:
        assert sum(row.prompt == prompt for row in read_prompts(tmp_path / name)) == 1000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@quick
@given(
    st.lists(st.text("ab ,;|\t\"'\n\\é猫😀#07[{", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([None, 2]),
)
def test_what_a_writer_wrote_comes_back(read, written, delimiter, indent):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(written)])
    assert texts(read("p.csv", table.getvalue())) == written
    assert texts(read("p.json", json.dumps([{"prompt": prompt} for prompt in written], indent=indent))) == written


@quick
@given(st.sampled_from(list(CLEAN)), st.integers(0, 60), st.integers(0, 9), st.binary(max_size=4))
def test_a_mangled_file_gives_prompts_or_an_input_error(read, name, start, length, noise):
    content = CLEAN[name].encode()
    try:
        rows = read(name, content[:start] + noise + content[start + length :])
    except InputError as error:
        assert name in str(error)
    else:
        assert rows and all(row.prompt for row in rows)


def test_the_command_prints_json_lines(tmp_path):
    (tmp_path / "p.dat").write_bytes("1;café;ugly\n".encode("cp1252"))
    app = typer.Typer()
    app.command()(prompts)
    flags = "--format csv --no-header --delimiter ; --column 2 --negative-column 3 --encoding cp1252"
    result = CliRunner().invoke(app, [str(tmp_path / "p.dat"), *flags.split()], catch_exceptions=False)
    assert json.loads(result.stdout_bytes) == {"prompt": "café", "negative_prompt": "ugly", "extra": {"1": "1"}}


def test_the_command_loads_nothing_heavy(tmp_path):
    (tmp_path / "p.csv").write_text(CSV, "utf-8")
    program = (
        "import sys; from omni_rollout.cli.main import app; app(['prompts', sys.argv[1]], standalone_mode=False);"
        "print(sorted({'torch', 'numpy', 'pyarrow'} & sys.modules.keys()))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "p.csv"]).splitlines()
    assert [json.loads(line)["prompt"] for line in output[:-1]] == PROMPTS
    assert output[-1] == b"[]"


@pytest.mark.parametrize("images", [{"image": "0.png"}, {"media": [{"modality": "image", "uri": "0.png"}]}])
def test_input_images_may_lie_in_another_folder(read, tmp_path, images):
    (tmp_path / "0.png").touch()
    line = json.dumps({"prompt": "make it red", **images})
    assert read("edit.jsonl", line, image_folder=tmp_path) == [PromptRow("make it red", images=(tmp_path / "0.png",))]
    with pytest.raises(InputError, match=r"'0\.png' is not a file .*--image-folder"):
        read("edit.jsonl", line)
    with pytest.raises(InputError, match="--image-folder: there is no folder"):
        read("edit.jsonl", line, image_folder=tmp_path / "absent")


def test_other_media_are_never_dropped_in_silence(read):
    media = [
        {"modality": kind, "uri": f"data:,{base64.b64encode(kind.encode()).decode()}"} for kind in ("video", "image")
    ]
    assert read("m.jsonl", json.dumps({"prompt": "a", "media": "oil paint"}))[0].extra == {"media": "oil paint"}
    [row] = read("m.jsonl", line := json.dumps({"prompt": "a", "media": media}))
    assert (row.images, row.videos, row.extra) == ((b"image",), (b"video",), {})
    assert read("m.jsonl", line, video_column="")[0].extra == {"media": media[:1]}


@pytest.mark.parametrize("column", ["audio", "Audio Path", "audios"])
def test_an_audio_column_names_clips(tmp_path, column):
    for name in ("a.wav", "b.FLAC", "c.mp3"):
        (tmp_path / name).touch()
    (tmp_path / "p.csv").write_text(f"prompt,{column}\none,a.wav\ntwo,\nthree, b.FLAC\nfour,c.mp3\n")
    rows = list(read_prompts(tmp_path / "p.csv"))
    assert [[path.name for path in row.audios] for row in rows] == [["a.wav"], [], ["b.FLAC"], ["c.mp3"]]
    assert rows[0].extra == {}
    left = next(read_prompts(tmp_path / "p.csv", PromptOptions(audio_column="")))
    assert (left.audios, left.extra) == ((), {column: "a.wav"})


def test_clips_in_verls_layout_in_a_chat_and_in_a_row(read):
    chat = [{"role": "user", "content": "<audio>Who?"}]
    [row] = read("p.parquet", parquet([{"prompt": chat, "audios": [{"bytes": b"RIFF", "path": "a.wav"}]}]))
    assert (row.prompt, row.messages, row.audios) == ("Who?", chat, (b"RIFF",))
    parts = [{"type": "audio", "audio": "data:audio/wav;base64,UklGRg=="}, {"type": "text", "text": "Who?"}]
    [row] = read("p.json", json.dumps([{"prompt": [{"role": "user", "content": parts}]}]))
    assert row.audios == (b"RIFF",)


def test_words_about_sound_are_no_clip_and_a_missing_clip_is_named(read):
    [row] = read("p.csv", "prompt,audio\na storm,rain on a roof\n")
    assert (row.audios, row.extra) == ((), {"audio": "rain on a roof"})
    with pytest.raises(InputError, match=r"line 2: the audio 'gone\.wav' is not a file.*--audio-column"):
        read("p.csv", "prompt,audio\na storm,gone.wav\n")


def test_a_row_without_clips_has_the_repr_that_older_folders_know_it_by():
    old = "PromptRow(prompt='a', negative_prompt=None, messages=None, negative_messages=None, images=(), extra={})"
    assert repr(PromptRow("a")) == old


def test_videos_in_verls_layout_and_in_a_table(read, tmp_path):
    (tmp_path / "v.mp4").touch()
    read = functools.partial(read, image_folder=tmp_path)
    chat = [{"role": "user", "content": "<video>What happens?"}]
    for entry in ("v.mp4", {"type": "video", "video": "file://v.mp4", "fps": 2}):
        [row] = read("p.jsonl", json.dumps({"messages": chat, "videos": [entry]}))
        assert (row.prompt, row.videos, row.extra) == ("What happens?", (tmp_path / "v.mp4",), {})
    with pytest.raises(InputError, match="its own 'nframes'"):
        read("p.jsonl", json.dumps({"messages": chat, "videos": [{"video": "v.mp4", "nframes": 8}]}))
    assert [len(row.videos) for row in read("p.csv", "prompt,video\none,v.mp4\ntwo,a slow pan\n")] == [1, 0]


def test_a_decoded_clip_of_a_hugging_face_data_set_is_read(read):
    clip = {"array": sound(2000).tolist(), "sampling_rate": 8000, "path": "/on/another/machine.wav"}
    [row] = read("p.parquet", parquet([{"prompt": "<audio> Who speaks?", "audio": clip}]))
    samples, rate = soundfile.read(io.BytesIO(row.audios[0]))
    assert (samples.tolist(), rate, row.extra) == (clip["array"], 8000, {})


@pytest.mark.parametrize(
    "record",
    [{"prompt": [{"role": "user", "content": "<audio> Who?"}]}, {"prompt": "<audio> Who?", "audio": None}],
    ids=["chat", "text"],
)
def test_a_marker_with_nothing_behind_it_is_refused(read, record):
    with pytest.raises(InputError, match="the prompt has <audio>, and the row has no"):
        read("p.jsonl", json.dumps(record))
    assert texts(read("p.jsonl", json.dumps(record), audio_column="")) == ["<audio> Who?"]
    assert texts(read("p.txt", "a poster of the <audio> tag")) == ["a poster of the <audio> tag"]
