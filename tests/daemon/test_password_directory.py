import pytest

from spudsort.errors import InputError
from spudsort.state_directory import require_state_directory
from spudsort.web.password import remove_password, set_password


@pytest.mark.parametrize("change_password", [lambda path: set_password(path, "maris piper"), remove_password])
def test_missing_state_directory_is_rejected_and_not_created(tmp_path, change_password):
    with pytest.raises(InputError, match="--state"):
        change_password(tmp_path / "mistyped")
    assert not list(tmp_path.iterdir())


def test_directory_of_unrelated_files_is_not_a_state_directory(tmp_path):
    require_state_directory(tmp_path)
    (tmp_path / "site.yaml").touch()
    with pytest.raises(InputError, match="not a state directory"):
        require_state_directory(tmp_path)
    (tmp_path / "records.sqlite").touch()
    require_state_directory(tmp_path)
