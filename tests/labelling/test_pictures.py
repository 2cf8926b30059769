"""Which pictures a row or a folder sends, and which files it cannot."""

import os
from pathlib import Path

import pytest
from starlette.responses import JSONResponse

from tests.labelling.running import A_OR_B, jsonl, save, texts, written
from tests.support.pictures import asking, drawn, url_of

RED, BLUE = drawn("red"), drawn("blue")
TASK = 'messages:\n  - {role: user, images: "{{ photo }}", content: "Which?"}\noptions: [a, b]\n'


@pytest.fixture(autouse=True)
def _files(label):
    for name, file in {"data/red.png": RED, "data/more/blue.png": BLUE, "private/blue.png": BLUE}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        save(name, file)


def label_rows(label, names, *flags):
    save("task.yaml", TASK)
    save("data/rows.jsonl", jsonl({"photo": name} for name in names))
    return label.run("--task", "task.yaml", "--input", "data/rows.jsonl", "--output", "out.jsonl", *flags)


def urls_sent(server):
    return sorted(body["messages"][0]["content"][0]["image_url"]["url"] for body in server.bodies)


def test_a_row_names_a_file_beside_the_data_or_a_url(label, server):
    urls = ["https://pictures.invalid/cat.png", url_of(BLUE)]
    assert label_rows(label, ["red.png", " more\\blue.png", *urls]).exit_code == 0
    assert urls_sent(server) == sorted([url_of(RED), url_of(BLUE), *urls])
    assert asking("Which?", url_of(RED)) in server.prompts
    assert written()[0]["row"] == {"photo": "red.png"}


def test_an_accent_may_be_spelled_either_way(label):
    save("data/caf\u00e9.png", RED)
    save("data/the\u0301.png", BLUE)
    assert label_rows(label, ["cafe\u0301.png", "th\u00e9.png"]).exit_code == 0


def test_a_files_type_is_told_by_its_content(label, server):
    for form in ("JPEG", "GIF", "WEBP", "BMP"):
        save(f"data/{form}.png", drawn("red", form=form))
    assert label_rows(label, ["JPEG.png", "GIF.png", "WEBP.png", "BMP.png"]).exit_code == 0
    assert [url.partition(";")[0] for url in urls_sent(server)] == [
        f"data:image/{kind}" for kind in ("bmp", "gif", "jpeg", "webp")
    ]


def test_a_row_cannot_send_just_any_file(label, server):
    os.symlink("../private/blue.png", "data/link.png")
    os.mkfifo("data/pipe.png")
    save("data/large.png", RED + bytes(20 * 2**20))
    faults = {
        "../private/blue.png": "is outside",
        os.path.abspath("private/blue.png"): "is outside",
        "link.png": "is outside",
        "file://" + os.path.abspath("data/red.png"): "is not a path",
        "rows.jsonl": "is not a picture",
        "pipe.png": "is not a picture",
        "more": "is not a picture",
        "large.png": "larger than 20 MiB",
        "absent.png": "No such file",
        "a\0.png": "cannot be read",
        "": "empty",
    }
    assert label_rows(label, ["red.png", *faults]).exit_code == 1
    assert urls_sent(server) == [url_of(RED)]
    for record, fault in zip(written()[1:], faults.values(), strict=True):
        assert fault in record["error"]


def test_pictures_elsewhere_need_their_folder_named(label, server):
    refused = label_rows(label, ["../private/blue.png"])
    assert (refused.exit_code, "--image-root" in refused.output, server.bodies) == (2, True, [])
    assert label_rows(label, ["../private/blue.png"], "--image-root", "private").exit_code == 0


def test_piped_rows_have_no_folder_of_their_own(label):
    arguments, rows = ("Which?", *A_OR_B, "--image", "{photo}", "--input", "-"), jsonl([{"photo": "data/red.png"}])
    assert label.run(*arguments, input=rows).exit_code == 2
    assert label.run(*arguments, "--image-root", "data", input=rows).exit_code == 0


def test_a_row_is_labelled_again_when_its_picture_has_changed_but_not_when_it_has_gone(label, server):
    names = ["red.png", "other.png", "more/blue.png"]
    save("data/other.png", RED)
    assert label_rows(label, names).exit_code == 0
    save("data/other.png", BLUE)
    Path("data/more/blue.png").unlink()
    server.reset()
    assert "The pictures of 1 row have changed" in label_rows(label, names).stderr
    red, other, blue = (record["pictures"] for record in written())
    assert (urls_sent(server), other) == ([url_of(BLUE)], blue)
    server.reset()
    assert (label_rows(label, names).exit_code, urls_sent(server), red != blue) == (0, [], True)


def test_a_picture_that_was_put_right_is_labelled_when_the_run_is_resumed(label, server):
    assert label_rows(label, ["red.png", "late.png"]).exit_code == 1
    save("data/late.png", BLUE)
    server.reset()
    assert label_rows(label, ["red.png", "late.png"]).exit_code == 0
    assert (urls_sent(server), texts(field="photo")) == ([url_of(BLUE)], ["red.png", "late.png"])


@pytest.mark.parametrize(("code", "status"), [(None, 1), ("unsupported_by_backend", 2)])
def test_a_picture_that_the_server_rejects_is_a_bad_row_and_a_blind_server_stops_the_run(label, server, code, status):
    async def reject(_body):
        return JSONResponse({"error": {"message": "no", "code": code, "param": None}}, 400)

    server.before = reject
    assert label_rows(label, ["red.png"]).exit_code == status


def test_a_folder_is_a_row_for_each_picture(label, server):
    for name in ("data/._red.png", "data/notes.txt", "data/Z.JPG", "data/phone.heic"):
        save(name, RED if name.endswith("JPG") else b"text")
    assert label.run("Which?", *A_OR_B, "--input", "data", "--output", "out.jsonl").exit_code == 1
    assert texts(field="image") == ["Z.JPG", "more/blue.png", None, "red.png"]
    assert written()[1]["row"] == {"image": "more/blue.png", "folder": "more"}
    assert urls_sent(server) == sorted(map(url_of, (RED, BLUE, RED)))


def test_a_task_may_have_several_pictures_and_one_that_some_rows_lack(label, server):
    images = '["data/red.png", "{% if other %}{{ other }}{% endif %}"]'
    task = TASK.replace('"{{ photo }}"', images)
    assert label.task(task, [{"other": "data/more/blue.png"}, {"other": None}], "--concurrency", 1).exit_code == 0
    assert server.prompts == [asking("Which?", url_of(RED), url_of(BLUE)), asking("Which?", url_of(RED))]


def test_one_prompt_takes_any_picture_that_the_user_names(label, server):
    assert label.run("Which?", *A_OR_B, "--image", os.path.abspath("private/blue.png")).exit_code == 0
    assert server.prompts == [asking("Which?", url_of(BLUE))]


def test_a_dry_run_names_the_picture(label):
    assert 'It is shown "red.png".' in label_rows(label, ["red.png"], "--dry-run").output
