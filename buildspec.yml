# Builds the image in CodeBuild, runs its selftest, and only then pushes it to ECR.
# The project needs privileged mode: deploy/codebuild.yaml makes one. Its variables override these.
version: 0.2

env:
  shell: bash
  variables:
    REPOSITORY: smrun
    STACK: cu130
    EFA: "on"
    COMPAT: "on"
    # The Dockerfile's base, from AWS's mirror: Docker Hub limits pulls from CodeBuild's shared addresses.
    BASE_IMAGE: public.ecr.aws/docker/library/debian:12-slim@sha256:7b140f374b289a7c2befc338f42ebe6441b7ea838a042bbd5acbfca6ec875818
  exported-variables:
    - IMAGE_URI

phases:
  # There is no post_build: CodeBuild runs that phase even after a failure.
  build:
    commands:
      - pushed=$(docker/push)
      - export IMAGE_URI=${pushed#image_uri=}
      - echo "$pushed"
