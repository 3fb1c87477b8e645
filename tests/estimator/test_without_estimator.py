import pytest

import keyed_estimator
from tests.conftest import HAS_ESTIMATOR


@pytest.mark.skipif(HAS_ESTIMATOR, reason="this TensorFlow has tf.estimator")
@pytest.mark.parametrize("name", ["KeyedHead", "forward_features", "keyed_receiver_fn"])
def test_a_wrapper_imports_and_its_call_names_both_ways_out(name):
    wrapper = getattr(keyed_estimator, name)
    with pytest.raises(keyed_estimator.UsageError, match=rf"{name} needs .*2\.15.*add-key"):
        wrapper(object(), "id")
