import pytest

from tests.support.oci.rig import Rig
from tests.support.oci.server import serving


@pytest.fixture
def cloud(tmp_path):
    with serving(tmp_path) as served:
        yield served


@pytest.fixture
def rig(cloud):
    return Rig(cloud)
