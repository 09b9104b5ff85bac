import pytest

from support.containers import require_image
from support.images import scratch_image


@pytest.fixture(autouse=True)
def _image_for_docker_tests(request):
    if request.node.get_closest_marker("docker"):
        require_image()


@pytest.fixture
def new_image():
    with scratch_image() as name:
        yield name
