"""The Helm chart's values, from which its values schema is generated."""

from typing import Annotated, Any, Literal

from msgspec import field

from gpusteward.api.meta import Model, doc, schema
from gpusteward.api.operand import EnvVar
from gpusteward.api.policy import PolicySpec

Object = dict[str, Any]
Text = Annotated[str, schema(minLength=1)]


class Image(Model, frozen=True):
    """The one image of both the controller and the agent."""

    repository: Annotated[str, doc("The registry and path, without the image's name.")]
    image: Annotated[Text, doc("The image's name.")]
    version: Annotated[str, doc("A tag or a sha256: digest. Empty: the chart's appVersion.")]
    pull_policy: Annotated[Literal["Always", "IfNotPresent", "Never"], doc("As in a container.")]
    pull_secrets: Annotated[tuple[Text, ...], doc("Names of Secrets in the release's namespace.")]


class Controller(Model, frozen=True):
    """The controller's Deployment. The Jobs that upgrade and uninstall are placed like it."""

    replicas: Annotated[int, doc("One leads; the others stand by."), schema(minimum=1)]
    resources: Annotated[Object, doc("As in a container.")]
    priority_class_name: Annotated[str, doc("As in a pod.")]
    node_selector: Annotated[dict[str, str], doc("Where it may run, among the Linux nodes.")]
    tolerations: Annotated[tuple[Object, ...], doc("Besides those of gpusteward's own taints.")]
    env: Annotated[tuple[EnvVar, ...], doc("As in a container. Images may be named here.")]


class Agent(Model, frozen=True):
    """The agent's DaemonSet."""

    resources: Annotated[Object, doc("As in a container. Leave room for four CUDA contexts.")]
    priority_class_name: Annotated[str, doc("As in a pod.")]


class RuntimeClass(Model, frozen=True):
    """A RuntimeClass for the pods that name NVIDIA's. gpusteward itself needs none."""

    create: Annotated[bool, doc("Create it, unless the cluster has one of that name.")] = False
    name: Annotated[Text, doc("What pods give as runtimeClassName.")] = "nvidia"
    handler: Annotated[Text, doc("A handler that every GPU node's runtime has.")] = "runc"


Enabled = Annotated[bool, doc("Whether the chart creates it.")]
Labels = Annotated[dict[str, str], doc("The labels by which your monitoring stack selects it.")]


class ServiceMonitor(Model, frozen=True):
    """Has the Prometheus operator scrape the controller, the agents and the exporters."""

    enabled: Enabled = False
    labels: Labels = field(default_factory=dict)
    interval: Annotated[
        str, doc("The time between scrapes."), schema(pattern="^([0-9]+[hms])+$")
    ] = "30s"


class Alerts(Model, frozen=True):
    """A PrometheusRule with gpusteward's alerts."""

    enabled: Enabled = False
    labels: Labels = field(default_factory=dict)


class Dashboard(Model, frozen=True):
    """A ConfigMap with a dashboard, for Grafana's sidecar."""

    enabled: Enabled = False
    labels: Labels = field(default_factory=dict)
    namespace: Annotated[
        str, doc("Where Grafana looks for it. Empty: the release's namespace.")
    ] = ""


class Monitoring(Model, frozen=True):
    """Objects for a monitoring stack. The metrics themselves are always served."""

    service_monitor: ServiceMonitor = field(default_factory=ServiceMonitor)
    alerts: Alerts = field(default_factory=Alerts)
    dashboard: Dashboard = field(default_factory=Dashboard)


class Values(Model, frozen=True):
    """Values of the gpusteward chart."""

    image: Image
    log_level: Annotated[Literal["debug", "info", "warning", "error"], doc("Of both processes.")]
    controller: Controller
    agent: Agent
    create_policy: Annotated[bool, doc("Whether the chart creates the GPUPolicy.")]
    policy: Annotated[PolicySpec, doc("The spec of the GPUPolicy.")]
    # `helm upgrade --reuse-values` gives a later value no default, so none of these is required.
    log_format: Annotated[Literal["json", "text"], doc("json: one object on each line.")] = "json"
    runtime_class: RuntimeClass = RuntimeClass()
    device_classes: Annotated[
        Literal["auto", "always", "never"],
        doc(
            "Whether the chart creates the DeviceClasses. auto: if Helm sees that the API has DRA."
        ),
    ] = "auto"
    monitoring: Monitoring = field(default_factory=Monitoring)
    global_: Annotated[Object | None, doc("Set by Helm when this is a subchart.")] = field(
        default=None, name="global"
    )
