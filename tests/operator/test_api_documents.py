"""The AsyncAPI and OpenAPI documents, judged by those standards' own tools and schemas."""

import json
import subprocess

from openapi_spec_validator import OpenAPIV31SpecValidator

from tests.operator.installing import ROOT
from tests.support.api import served

_PARSE = """
const { Parser } = require("@asyncapi/parser");
new Parser().parse(require("fs").readFileSync(process.argv[1], "utf8")).then(({ document, diagnostics }) => {
  const errors = diagnostics.filter((each) => each.severity === 0).map((each) => [each.path, each.message]);
  console.log(JSON.stringify({ parsed: Boolean(document), errors: errors.slice(0, 10) }));
});
"""


def test_the_official_parser_finds_no_error_in_the_asyncapi_document():
    document = ROOT / "schemas/dunnage_schemas/generated/asyncapi.json"
    done = subprocess.run(
        ["node", "-e", _PARSE, document], cwd=ROOT / ".servers/asyncapi", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"parsed": True, "errors": []}


async def test_the_openapi_document_meets_the_official_schema(live):
    async with served(live) as api:
        document = (await api.get("/openapi.json")).json()
    assert [error.message for error in OpenAPIV31SpecValidator(document).iter_errors()] == []
