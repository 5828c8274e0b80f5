"""The same API on Ray Serve, with a replica on each GPU. Its import path is `fewstep.server.ray:build`."""

import os
from collections.abc import Mapping

from fastapi import FastAPI
from ray import serve

from fewstep.errors import DeviceError
from fewstep.manifest.graphs import Positive
from fewstep.server.access import Access
from fewstep.server.app import create_app
from fewstep.server.config import KEY_VARIABLE, Config
from fewstep.server.logs import log_to_stderr
from fewstep.server.service import Service

# A stopping replica has this long to finish its requests.
DRAIN_SECONDS = 300


class RayConfig(Config, frozen=True):
    replicas: Positive = 1
    no_auth: bool = False


def build(arguments: Mapping[str, object]) -> serve.Application:
    config = RayConfig.of(arguments)
    # Ray chooses the address, so the application cannot know that it is loopback.
    access = Access.of(os.environ.get(KEY_VARIABLE), no_auth=config.no_auth, exposed="Ray's proxy")
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="fewstep",
        num_replicas=config.replicas,
        ray_actor_options={"num_gpus": int(config.device != "cpu")},
        # More than a replica holds, so that probes get through and the excess is told 429 with Retry-After.
        max_ongoing_requests=2 * config.max_queue,
        max_queued_requests=config.replicas * config.max_queue,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
    )
    return deployment.bind(config, access)


class Replica:
    def __init__(self, config: Config, access: Access) -> None:
        log_to_stderr()
        self._service = Service(config, {"replica": serve.get_replica_context().replica_id.unique_id})
        self._service.pipeline.result()  # Ray sends requests once this returns
        self._access = access

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service, self._access)

    def check_health(self) -> None:
        if not self._service.alive:
            raise DeviceError("This replica's device has failed.")

    def __del__(self) -> None:
        if service := getattr(self, "_service", None):
            service.close()
