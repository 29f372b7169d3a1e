import errno
import pickle

import pytest

from oarlock.base import errors

KINDS = [kind for kind in vars(errors).values() if isinstance(kind, type)]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if issubclass(kind, Exception)])
def test_every_error_is_ours_prints_plainly_and_can_cross_processes(kind):
    error = pickle.loads(pickle.dumps(kind("It is 'wrong'.")))
    assert isinstance(error, errors.OarlockError)
    assert str(error) == "It is 'wrong'."


@pytest.mark.parametrize(
    ("kind", "builtin"),
    [
        (errors.ArgumentError, ValueError),
        (errors.ConfigError, ValueError),
        (errors.DataError, ValueError),
        (errors.FileFormatError, ValueError),
        (errors.UnknownNameError, KeyError),
        (errors.MissingFileError, FileNotFoundError),
    ],
)
def test_errors_can_be_caught_as_builtins(kind, builtin):
    assert issubclass(kind, builtin)


def test_a_file_error_keeps_its_number_out_of_the_message():
    error = errors.FileAccessError(errno.ENOSPC, "The disk is full.")
    assert (error.errno, str(error)) == (errno.ENOSPC, "The disk is full.")


def test_choices():
    assert errors.choices("hiden", ["hidden", "output"]) == "Did you mean 'hidden'?"
    assert errors.choices("z", "abc", most=2) == "Choose from 'a', 'b' and 1 more."
    assert errors.choices("z", []) == "There are none."
