"""The task that tells the parent which kernels a worker has."""

from flagreg.providers.digests import kernels
from flagreg.rules.acceptance import Build
from flagreg.testing import pool
from flagreg.tools.verify.settings import Settings
from flagreg.tools.verify.worker.tasks import _observer


def installed(worker: pool.WorkerInfo, settings: Settings) -> tuple[Build, dict[str, bool]]:
    """Returns the build, and for each op whose kernel would get calls, whether it is routed."""
    observer = _observer(worker, settings)
    provider, routes = observer.accelerator.provider, observer.routes
    build = kernels.build(provider, provider.kernels(), observer.manifest.lock)
    return build, {key: route.routed for key, route in routes.items() if route.reaches_kernel}
