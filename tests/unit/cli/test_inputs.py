import json

import pytest
import yaml

from gpusteward.api.meta import CEL_PREDICATES, CEL_RULES
from gpusteward.api.profile import ProfileSpec, Rule, Selector
from gpusteward.api.schema import structural
from gpusteward.cli.inputs import InputFiles, load
from gpusteward.config.errors import ConfigError
from gpusteward.vendors.names import VENDOR_LISTS
from tests.rules import ACCEPTED_RULES, REFUSED_RULES
from tests.support import CHECKOUT

HEAD = "apiVersion: gpusteward.io/v1alpha1\nkind: GPUProfile\nmetadata: {name: p}\n"
TEXT = HEAD + 'spec:\n  gpus:\n  - {select: {address: ["0000:01:00.0"]}, mode: vm-passthrough}\n'
RULES = (Rule(Selector(address=("0000:01:00.0",)), "vm-passthrough"),)
OBJECT = yaml.safe_load(TEXT)
SERVED = OBJECT | {
    "metadata": {"name": "p", "uid": "u", "generation": 2, "managedFields": [{"fieldsV1": {}}]},
    "status": {"nodes": 1},
}


def read(content):
    return load(content.encode() if isinstance(content, str) else content, InputFiles())


FORMS = {
    "plain": TEXT,
    "windows": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": TEXT.encode("utf-16"),
    "empty documents": f"---\n# nothing\n---\n{TEXT}---\n",
    "an address that YAML 1.1 takes for base 60": TEXT.replace('"', ""),
    "json with tabs": json.dumps(OBJECT, indent="\t"),
    "kubectl get": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [SERVED]}),
    "jq .items": json.dumps([SERVED]),
}


@pytest.mark.parametrize("content", FORMS.values(), ids=list(FORMS))
def test_every_form_gives_the_same_profile(content):
    assert read(content) == InputFiles({"p": RULES})


def test_several_objects_are_all_kept_or_named():
    other = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "gpus"}}
    objects = [OBJECT, OBJECT | {"metadata": {"name": "q"}}, other]
    for content in (yaml.safe_dump_all(objects), "\n".join(map(json.dumps, objects))):
        assert read(content) == InputFiles({"p": RULES, "q": RULES}, others=["Namespace gpus"])


def rule(text):
    return f"{HEAD}spec: {{gpus: [{text}]}}"


FLAWS = [
    (rule("{selct: {}}"), "unknown field spec.gpus[0].selct; did you mean select?"),
    (rule("{select: {deviceId: [1eb8]}}"), "select.deviceId; did you mean deviceID?"),
    (rule("{mig: {device: {}}}"), "unknown field spec.gpus[0].mig.device; did you mean devices?"),
    (rule("{mig: 3}"), "spec.gpus[0].mig must be a map"),
    (rule("{replicas: many}"), "replicas must be a whole number"),
    (rule("{replicas: 010}"), "replicas must be a whole number, but is '010'"),
    (rule("{partition: {memory: NSP4}}"), "did you mean NPS4?"),
    *((rule(json.dumps(given)), words) for given, words in REFUSED_RULES),
    (rule("{mode: vm}"), "spec.gpus[0].mode is 'vm'; valid: container, vm-passthrough, vm-vgpu"),
    (rule("{select: {index: []}}"), "items in spec.gpus[0].select.index must be at least 1"),
    (rule("{select: {index: }}"), "select.index must be a list, but is empty"),
    (rule("{select: {index: [-1]}}"), "select.index[0] must be at least 0"),
    (rule("{select: {index: [true]}}"), "select.index[0] must be a whole number"),
    (rule("{select: {model: ''}}"), "the length of spec.gpus[0].select.model"),
    (rule("{select: {address: ['3b:00']}}"), "address[0] is '3b:00', which does not match"),
    (rule('{select: {deviceID: ["1eb8\\n"]}}'), "deviceID[0] is '1eb8\\n'"),
    (rule("{select: {model: true}}"), "but is True; put it in quotes"),
    (rule("{exclude: true, mode: container}"), "spec.gpus[0]: exclude cannot be combined"),
    (rule("{mode: container, vgpu: {A10-12Q: 2}}"), "spec.gpus[0]: vgpu needs mode vm-vgpu"),
    (rule("{vgpu: {A10-12Q: 0}}"), "vgpu.A10-12Q must be at least 1"),
    (rule("{mode: container, mode: vm-vgpu}"), "line 4: spec.gpus[0].mode is given twice"),
    ('{"kind": "GPUProfile", "kind": "x"}', "kind is given twice"),
    (f"{HEAD}gpus: []", "unknown field gpus"),
    (f"{TEXT}---\n{TEXT}", "GPUProfile p: it is given twice"),
    (TEXT.replace("GPUProfile", "GpuProfile"), "no such kind; valid: GPUProfile"),
    (TEXT.replace("v1alpha1", "v1"), "apiVersion must be gpusteward.io/v1alpha1"),
    (TEXT.replace("name: p", "name: P_1"), "metadata.name must be"),
    (TEXT.replace("name: p", "nmae: p"), "needs metadata.name"),
    (HEAD.replace("Profile", "Policy"), "metadata.name must be default"),
    (
        HEAD.replace("GPUProfile", "configmap").replace("gpusteward.io/v1alpha1", "v1"),
        "did you mean ConfigMap?",
    ),
    ("# only this", "no object"),
    ("just words", "must be a map"),
    ("a: b: c", "neither YAML nor JSON: line 1"),
    (f"# caf\xe9\n{TEXT}".encode("cp1252"), "save it as UTF-8"),
]


@pytest.mark.parametrize(("content", "words"), FLAWS, ids=[words for _, words in FLAWS])
def test_a_flaw_is_named(content, words):
    with pytest.raises(ConfigError) as raised:
        read(content)
    assert words in str(raised.value)


@pytest.mark.parametrize("given", ACCEPTED_RULES, ids=json.dumps)
def test_what_the_server_takes_is_taken_without_a_word(given):
    files = read(rule(json.dumps(given)))
    assert (len(files.profiles["p"]), files.respelled) == (1, [])


def test_other_spellings_are_read_and_pointed_out():
    loose = read(rule("{select: {deviceID: [2236]}, partition: {compute: cpx}, replicas: '4'}"))
    exact = read(rule("{select: {deviceID: ['2236']}, partition: {compute: CPX}, replicas: 4}"))
    assert loose.profiles == exact.profiles
    assert len(loose.respelled) == 3
    assert 'spec.gpus[0].partition.compute is read as "CPX"' in loose.respelled[1]


def test_every_cel_rule_of_a_profile_is_checked():
    schema = structural(ProfileSpec, VENDOR_LISTS, defaults=False)
    rules = schema["properties"]["gpus"]["items"][CEL_RULES]
    assert json.dumps(schema).count('"rule":') == len(rules)
    assert all(cel_rule["rule"] in CEL_PREDICATES for cel_rule in rules)


CONFIG_EXAMPLES = set(CHECKOUT.glob("examples/*.yaml")) - {CHECKOUT / "examples/first-pod.yaml"}


@pytest.mark.parametrize("path", sorted(CONFIG_EXAMPLES), ids=lambda p: p.name)
def test_the_examples_load(path):
    files = read(path.read_bytes())
    configs = files.vendor_configs()
    assert files.profiles or files.policy or configs
    assert not files.others
