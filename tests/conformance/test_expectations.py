import pytest

from logparity_conformance.expectations import read_expectations
from logparity_conformance.verdicts import UsageError

TEXT = "# café\nV1.top-p\n\nC4  # no n\n"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        b'"v1.TOP-P";;\n\xc2\xa0C4.choices, C4.stream',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "known").write_bytes(data)
    assert read_expectations(tmp_path / "known") == {"V1.top-p", "C4.choices", "C4.stream"}


def test_an_unknown_id_is_named_with_its_line(tmp_path):
    (tmp_path / "known").write_text("C4\n\nV1.topp\n")
    with pytest.raises(UsageError, match=r"line 3: 'V1\.topp'.*Did you mean V1\.top-p"):
        read_expectations(tmp_path / "known")
