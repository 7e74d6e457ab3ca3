import pytest

from bytelatent import UserError
from bytelatent.convert.shell import Script, is_unknown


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
