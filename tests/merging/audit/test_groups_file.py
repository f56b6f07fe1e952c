import json
from pathlib import Path

import pytest

import interp_audit as ia
from interp_audit.merging.audit.config import GroupConfig, read_groups


def test_audit_reads_groups_with_bom_crlf_and_any_key_spelling(checkpoints):
    lines = [
        f"\ufeffRoot = {json.dumps(str(Path(checkpoints[0]).parent))}",
        "Minimal-Pairs = 'none'",
        "methods = ['average', 'permute']",
        "[groups.all]",
        "models = ['seed0', 'seed1', 'seed2']",
        "[groups.control]",
        "models = ['seed0', 'seed1']",
        "methods = 'average'",
        "varies = 'data'",
    ]
    Path("study").mkdir()
    Path("study/groups.toml").write_text("\r\n".join(lines))
    result = ia.audit(groups="study/groups.toml", n=6, tokens=512)
    assert [(row.group, row.method, row.n, row.accuracy) for row in result.summary] == [
        ("all", "average", 3, None),
        ("all", "permute", 3, None),
        ("control", "average", 1, None),
    ]
    assert [group.group for group in result.list_scaling_groups()] == ["all"]


def test_every_key_is_read_and_paths_start_at_the_file():
    Path("study/local").mkdir(parents=True)
    Path("study/groups.toml").write_text(
        "context = 16\ndata = 'wikitext'\nbase = './base'\n"
        "[groups.My-Group]\nmodels = ['local', 'owner/model']\nmethods = 'ties'\n"
        "data = ['a.txt', 'sample']\nminimal_pairs = ['NONE', 'b.csv']\ncalibration = 'c.txt'\n"
        "JOINT = 'x/y/z'\nvaries = 'data order'"
    )
    expected = GroupConfig(
        models=["study/local", "owner/model"],
        methods=["ties"],
        data=["study/a.txt", "sample"],
        minimal_pairs=["NONE", "study/b.csv"],
        calibration=["study/c.txt"],
        base="study/base",
        joint="study/x/y/z",
        context=16,
        varies="data order",
    )
    assert read_groups("study/groups.toml") == {"My-Group": expected}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no groups"),
        ("[group.a]", "has no groups"),
        ("[groups]\nmodels = ['x', 'y']", "has no groups"),
        ("[groups.a]".encode("utf-16"), "g.toml is not in UTF-8"),
        ("[groups.a", "Could not read the groups"),
        ("[groups.a]\nmodel = ['x']", "Group a in g.toml has the unknown key.*Did you mean models"),
        ("roots = 'x'\n[groups.a]", "Did you mean root"),
        ("[groups.a]\nroot = 'x'", "unknown key 'root'"),
        ("[groups.a]\nmodels = [1, 2]", "models must be a string or a non-empty list"),
        ("[groups.a]\nmethods = []", "methods must be a string or a non-empty list"),
        ("[groups.a]\nbase = ['x']", r"base must be a string\."),
        ("[groups.a]\ncontext = true", "context must be an integer"),
        ("[groups.a]\ncontext = '8'", "context must be an integer"),
        ("[groups.a]\nmodels = ['x']", "Group a in g.toml needs two or more"),
        ("data = ''\n[groups.a]", "data is empty"),
        ("[groups.a]\nvaries = ' '", "varies is empty"),
        ("data = 'a'\nDATA = 'b'", "a key twice"),
        ("My groups\n[groups.a]", r"g.toml: .*line 1"),
    ],
)
def test_invalid_groups_file_is_rejected(content, message):
    Path("g.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ia.InputError, match=message):
        ia.audit(groups="g.toml")
