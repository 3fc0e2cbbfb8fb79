import pytest

from tests.soak.kills import survive_kills


@pytest.mark.slow
def test_a_run_survives_real_kills_at_random_instants(tmp_path):
    assert survive_kills(tmp_path, seed=4, most=2)["kills"]
