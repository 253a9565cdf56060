"""A short round of damage.py, on fixed seeds."""

import pytest
from damage import Limits, check_sound, damage_sample, fault_of, run_capped
from damage_samples import make_samples


def test_no_damaged_input_crashes_or_hangs(pipefit, shared, tmp_path):
    program, refused = pipefit.path.resolve(), 0
    for sample in make_samples(program, shared, tmp_path):
        check_sound(program, sample, Limits())
        codes, failures = damage_sample(program, sample, range(8), Limits(), tmp_path / "damaged")
        assert not failures
        refused += codes[2]
    assert refused > 0


@pytest.mark.parametrize(
    "script", ["kill -SEGV $$", "exit 2", "echo 'error: out of memory' >&2; exit 2", "while :; do :; done"]
)
def test_a_crash_a_silent_refusal_and_a_hang_are_faults(script, tmp_path):
    assert fault_of(*run_capped(["sh", "-c", script], tmp_path, Limits(seconds=1)))
