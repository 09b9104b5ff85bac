# The image, and the tests that need more than .venv. The Makefile includes this file.

.PHONY: image

image:
	docker/build
