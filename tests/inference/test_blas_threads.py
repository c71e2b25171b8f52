"""ctloc restores the BLAS thread limit of the host program."""

import pytest
from threadpoolctl import threadpool_limits

from ctloc_db.inference import blas_threads


def get_thread_counts():
    return {library.num_threads for library in blas_threads._list_blas_libraries()}


def test_overlapping_limits_restore_host_setting():
    if not get_thread_counts():
        pytest.skip("this NumPy's BLAS has no thread setting")
    with threadpool_limits(2, "blas"):
        first, second = blas_threads.limit_blas_threads(), blas_threads.limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_thread_counts() == {2}
        with pytest.raises(ZeroDivisionError), blas_threads.limit_blas_threads():
            raise ZeroDivisionError
        assert get_thread_counts() == {2}
