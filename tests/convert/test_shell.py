import pytest

from bytelatent import UserError
from bytelatent.convert.shell import Script
from bytelatent.convert.shell_values import is_unknown


def last_command(text, **given):
    return Script(text, given).commands[-1]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ('A=2\nexport B="x $A"\nrun $B "$B" \'$B\'', ["x", "2", "x 2", "$B"]),
        ("run ${A:-3} ${B:=4} $B ${C:+no}", ["3", "4", "4"]),
        ("A=8; B=$((A * (1 + $A) / 5)); run $B", ["14"]),
        ('A="\n --x 1 \\\n --y\n"\nA="$A --z"\nrun $A', ["--x", "1", "--y", "--z"]),
        (
            "A=(\n --x 'a b' # it's\n)\nA+=(--y)\nrun \"${A[@]}\" ${A[0]}",
            ["--x", "a b", "--y", "--x"],
        ),
        ("X=1 run a \\\n b#c 2>&1 >log # no", ["a", "b#c"]),
        ("cat <<EOF > f\nit's\nA=2\nEOF\nrun ${A:-1} $@", ["1"]),
        (
            'A=b\nif [ $A = a ]; then N=1\nelif [[ "$A" == b ]]; then N=2\nelse N=3; fi\nrun $N',
            ["2"],
        ),
        ("A=1\nif [ $A -gt 1 ]\nthen\n if true; then A=5; fi\nelse\n A=6\nfi\nrun $A", ["6"]),
        ("A=1; if [ a = b ]; then mkdir x || { echo x; exit 1; }; A=5; fi; run $A", ["1"]),
        ("A=1; [ a = b ] && { B=2; A=2; }; { C=3; }; run $A $C", ["1", "3"]),
        ("f()\n{\n B=1\n}\nfunction g {\n B=2\n}\nh(){ B=3; }; A=1; run $A", ["1"]),
        ("A=1; [ $A = 2 ] && A=3; run $A", ["1"]),
        ('M=8B; case "$M" in\n 1B|2B) A=1;;\n *B)\n A=2\n ;;\n *) A=3;;\nesac; run $A', ["2"]),
        ("A=1; while [[ $# -gt 0 ]]; do case $1 in --a) A=$2; shift;; esac; done; run $A", ["1"]),
        ('A=x1; if [[ $A == x* && -z "$B" ]] || [ -f y ]; then A=2; fi; run $A', ["2"]),
        ('A=1; if [ -n "$KEY" ]; then A=2; elif [ "$1" = b ]; then A=3; fi; run $A', ["1"]),
        ("run `pwd`/a $(dirname $(realpath b/c))", ["./a", "b"]),
        ('C="run a"; sbatch <<END\n#SBATCH -N 2\nsrun bash -x -c "$C b"\nEND', ["a", "b"]),
        ("run '<think>' <in 2>err", ["<think>"]),
        ("C=\"run 'a b'\"\necho $C\neval $C", ["a b"]),
    ],
)
def test_words_are_those_that_a_shell_would_pass(script, words):
    assert last_command(script) == ["run", *words]


@pytest.mark.parametrize(
    "script",
    [
        "A=$(nproc | wc -l)",
        "A=`nproc`",
        "A=$UNSET",
        "A=$((UNSET + 1))",
        "A=$((1 / 0))",
        "A=1; if [ -f x ]; then A=2; fi",
        "A=1; if [ -f x ]; then B=2; else A=2; fi",
        "A=1; for n in 1 2; do A=$n; done",
        "A=1; case $1 in\n a) A=2;;\nesac",
        "A=1; f() {\n A=2\n}",
        "A=1; ((A++))",
        "A=1; f() { A=2; }",
        "A=1; mkdir x || { echo x; A=2; }",
        "A=1; mkdir x && { B=2; } || A=2",
    ],
)
def test_what_only_running_would_tell_is_unknown_until_it_is_given(script):
    _, word = last_command(f"{script}\nrun $A")
    assert is_unknown(word)
    assert last_command(f"{script}\nrun $A", A="7") == ["run", "7"]


def test_nothing_is_run(tmp_path):
    Script(f"touch {tmp_path}/a; B=$(touch {tmp_path}/b); eval touch {tmp_path}/c", {})
    assert not list(tmp_path.iterdir())


def test_an_open_quote_is_named_with_its_line():
    with pytest.raises(UserError, match='Line 2: " is never closed'):
        Script('A=1\nB="x\n', {})


def test_numbered_variables_are_the_arguments():
    given = {"2": "b c", "1": "a"}
    assert last_command('run "$@" "$*" $*', **given) == ["run", "a", "b c", "a b c", "a", "b", "c"]
    assert last_command('shift; run "$1" "$@"', **given) == ["run", "b c", "b c"]
    assert is_unknown(last_command('while x; do shift; done; run "$@"', **given)[1])
    assert is_unknown(last_command('run "$@"', **{"2": "b"})[1])


def test_scripts_beside_it_are_read_as_a_shell_would_pass_variables_to_them(tmp_path):
    (tmp_path / "sizes.sh").write_text("export A=1; B=2")
    (tmp_path / "job.sh").write_text("run $A ${B:-unset} $C $1")
    text = 'source "$(dirname "$0")/sizes.sh"; source absent.sh; C=3 bash job.sh $B'
    script = Script(text, {}, tmp_path / "train.sh")
    assert (script.commands, script.unread) == ([["run", "1", "unset", "3", "2"]], ["absent.sh"])


@pytest.mark.parametrize(
    ("text", "message"),
    [("source train.sh", "or itself"), ("A=xx\n" + "A=$A$A\n" * 40, "grows beyond")],
)
def test_a_script_without_an_end_is_refused(tmp_path, text, message):
    (tmp_path / "train.sh").write_text(text)
    with pytest.raises(UserError, match=message):
        Script(text, {}, tmp_path / "train.sh")
