"""Formulas, bounds and guards agree with plain arithmetic."""

from harness import made


def test_random_programs_hold_wherever_their_guards_pass(cpu):
    process = cpu.execute(made("build/size_algebra"), "2000")
    assert process.returncode == 0, cpu.log
    admitted, tried = map(int, process.stdout.split())
    assert tried / 2 < admitted < tried
