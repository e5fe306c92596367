"""Works out each driver's revision as the controller would, so that `plan` sees a new one."""

from collections.abc import Mapping
from dataclasses import replace
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec import structs

from gpusteward.api.meta import clip
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.operand import Operand
from gpusteward.api.policy import PolicySpec
from gpusteward.cli.inputs import InputFiles
from gpusteward.cli.view import ClusterView, PolicyDrivers
from gpusteward.controller.cache.config_maps import config_data
from gpusteward.controller.operands.driver_spec import Files, driver_spec_of, require_config_map
from gpusteward.controller.operands.render import enabled_operands
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.kinds import CONFIG_MAP, DEPLOYMENT
from gpusteward.vendors.common.pod_templates import OperandError

_CONTROLLER = "gpusteward-controller"


def driver_operands(policy: PolicySpec) -> dict[str, Operand]:
    """Return the enabled operands that are drivers, by name."""
    uses = enabled_operands(policy)
    return {name: policy.operands[name] for name, use in uses.items() if use.role == "Driver"}


def config_maps_of(driver: Operand) -> list[str]:
    """Return the names of the ConfigMaps that a driver needs."""
    names = (
        driver.config and driver.config.name,
        driver.repo_config and driver.repo_config.config_map_name,
        driver.cert_config and driver.cert_config.name,
    )
    return [name for name in names if name]


async def read_drivers(api: Api, view: ClusterView, files: InputFiles) -> ClusterView:
    """Read what the policy's drivers depend on, and return the view with their specs.

    A ConfigMap in the files takes the place of the cluster's.
    """
    drivers = driver_operands(view.catalog.policy or PolicySpec()).values()
    config_maps: dict[str, Files | None] = {}
    for name in {name for driver in drivers for name in config_maps_of(driver)}:
        if (data := files.config_map_data(name, view.namespace)) is not None:
            config_maps[name] = data
            continue
        try:
            config_maps[name] = config_data(await api.get(CONFIG_MAP.path(name, view.namespace)))
        except ApiError as error:
            if error.code == HTTPStatus.NOT_FOUND:
                config_maps[name] = None
            elif error.code != HTTPStatus.FORBIDDEN:
                raise
    needs_environ = not all(map(_names_its_image, drivers))
    environ = await _read_controller_environ(api, view.namespace) if needs_environ else {}
    return with_drivers(view, config_maps, environ)


def with_drivers(
    view: ClusterView, config_maps: Mapping[str, Files | None], environ: Mapping[str, str] | None
) -> ClusterView:
    """Return the view with the specs of its policy's drivers. No I/O.

    `config_maps` has None for a missing ConfigMap, and lacks one that cannot be read. `environ` is
    the controller's environment, if that is known.
    """
    policy, drivers = view.catalog.policy or PolicySpec(), PolicyDrivers()
    for name, driver in driver_operands(policy).items():
        required = config_maps_of(driver)
        if unread := [config_map for config_map in required if config_map not in config_maps]:
            drivers.unknown[name] = f"this command cannot read ConfigMap {unread[0]}"
        elif environ is None and not _names_its_image(driver):
            drivers.unknown[name] = f"its image is set in Deployment {_CONTROLLER}, which is unread"
        else:
            try:
                for config_map in required:
                    require_config_map(config_maps.get, config_map)
                drivers.specs[name] = driver_spec_of(name, policy, environ or {}, config_maps.get)
            except OperandError as error:
                drivers.invalid[name] = str(error)
    catalog = replace(
        view.catalog,
        operands=_operands(view, policy, drivers),
        drivers={name: spec.revision for name, spec in drivers.specs.items()},
    )
    return replace(view, catalog=catalog, drivers=drivers)


def _operands(
    view: ClusterView, policy: PolicySpec, drivers: PolicyDrivers
) -> tuple[OperandUse, ...]:
    """Return the operands, with the drivers as the policy has them, whatever is held back."""
    specs = [gpu_node.spec for gpu_node in view.gpu_nodes.values()]
    deployed = {name for spec in specs for name in spec.deployed}
    stored = view.catalog.operands or [use for spec in specs for use in spec.operands]
    uses = {
        use.name: structs.replace(use, retired=True) if use.role == "Driver" else use
        for use in stored
    }
    for name, use in enabled_operands(policy).items():
        if use.role == "Driver":
            fault = "" if name in deployed else clip(drivers.invalid.get(name, ""))
            uses[name] = structs.replace(use, fault=fault)
    return tuple(use for _, use in sorted(uses.items()))


def _names_its_image(driver: Operand) -> bool:
    return bool(driver.version or driver.image)


async def _read_controller_environ(api: Api, namespace: str) -> dict[str, str] | None:
    """Return the environment that the controller's Deployment sets. None if it cannot be known."""
    try:
        body = await api.get(DEPLOYMENT.path(_CONTROLLER, namespace))
    except ApiError as error:
        if error.code not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise
        return None
    deployment: Any = msgspec.json.decode(body)
    variables = deployment["spec"]["template"]["spec"]["containers"][0].get("env", ())
    if any("valueFrom" in variable for variable in variables):
        return None
    return {variable["name"]: variable.get("value", "") for variable in variables}
