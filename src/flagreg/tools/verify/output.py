"""The files that a run leaves: JSON, JUnit XML and a script for each finding."""

from pathlib import Path
from xml.etree import ElementTree

from flagreg import files
from flagreg.review.results.verify import Results
from flagreg.testing import reproducer_files
from flagreg.text import printable
from flagreg.tools.verify.summary import circumstances


def write(results: Results, folder: Path) -> None:
    (folder / reproducer_files.FOLDER).mkdir(parents=True, exist_ok=True)
    # The results go first: if the disk is full, the earlier ones then keep their reproducers.
    files.replace(folder / "results.json", (results.model_dump_json(indent=1) + "\n").encode())
    files.replace(folder / "junit.xml", junit(results))
    reproducer_files.clear(folder, ".py")
    stems = reproducer_files.stems(finding.op for finding in results.findings)
    for stem, finding in zip(stems, results.findings, strict=True):
        files.replace(folder / f"{stem}.py", finding.reproducer.encode())


def junit(results: Results) -> bytes:
    """Writes JUnit XML, with a case for each op and exclusion. An untested op is skipped."""

    def add(
        parent: ElementTree.Element, tag: str, text: str = "", **attributes: str
    ) -> ElementTree.Element:
        clean = {name: printable(value) for name, value in attributes.items()}
        element = ElementTree.SubElement(parent, tag, clean)
        element.text = printable(text) or None
        return element

    root = ElementTree.Element("testsuites")
    suite = add(
        root, "testsuite", name=f"flagreg verify {results.manifest}", time=f"{results.seconds:.1f}"
    )
    properties = add(suite, "properties")
    platform = results.platform
    facts = {"device": platform.device, "simulated": platform.simulated, "seed": results.seed}
    for name, value in (facts | platform.versions).items():
        add(properties, "property", name=name, value=str(value))

    for key in sorted(results.ops.keys() | {finding.op for finding in results.findings}):
        findings = [finding for finding in results.findings if finding.op == key]
        if findings or results.ops[key].status != "excluded":
            case = add(suite, "testcase", classname="ops", name=key)
        if findings:
            lines = [
                f"{f.symptom} ({circumstances(f)}): {f.detail}\n    {f.call}" for f in findings
            ]
            add(
                case,
                "failure",
                "\n".join(lines),
                message=findings[0].detail,
                type=findings[0].symptom,
            )
        elif results.ops[key].status == "untested":
            add(case, "skipped", message=f"untested: {results.ops[key].note}")
    for name, module in (results.modules or {}).items():
        case = add(suite, "testcase", classname="modules", name=name)
        if module.status in ("wrong", "raises"):
            add(case, "failure", module.case or "", message=module.detail, type=module.status)
        elif module.status == "untested":
            add(case, "skipped", message=f"untested: {module.detail}")
    for label, result in results.exclusions.items():
        case = add(suite, "testcase", classname="exclusions", name=label)
        if result.status != "still fails":
            add(case, "skipped", message=result.status)
    for key in results.unreviewed:
        case = add(suite, "testcase", classname="lock", name=key)
        add(
            case,
            "failure",
            message="its kernel is new or changed since the lock",
            type="unreviewed",
        )
    errors = results.incidents + ["the run was interrupted"] * (not results.complete)
    for number, message in enumerate(errors, 1):
        add(
            add(suite, "testcase", classname="run", name=f"incident {number}"),
            "error",
            message=message,
        )

    for attribute, path in {
        "tests": "testcase",
        "failures": "*/failure",
        "errors": "*/error",
        "skipped": "*/skipped",
    }.items():
        suite.set(attribute, str(len(suite.findall(path))))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))
