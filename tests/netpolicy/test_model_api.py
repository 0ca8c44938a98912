"""What `model-api` makes of each provider's requests, and whether its advice works."""

import base64
import gzip
import json
import re
import zlib
from dataclasses import replace

import brotli
import pytest
import yaml

from tests.netpolicy.scanner.wrapping import zstd
from tests.netpolicy.task_files import complaint, load
from tightbox.netpolicy.advice import Attempt
from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.explain import explain_decision
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.presets.model_body import MAX_BYTES
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.taskfile.network import changed_policy
from tightbox.netpolicy.urls import request_for

MODEL = {"preset": "model-api", "host": "m.a.test"}
OWN = {"resp_1", "msg_1", "rs_1"}
GEMINI = "/v1beta/models/gemini-2.5-pro"
VERTEX = "/v1/projects/evals/locations/global"
ARN = "arn%3Aaws%3Abedrock%3Aus-east-1%3A123456789012%3A"
URL = "https://b.test/x"


def request_of(line, port):
    method, target = line.split()
    scheme, method = ("wss", "GET") if method == "WS" else ("https", method)
    return request_for(method, f"{scheme}://m.a.test:{port}{target}")


def judge(line, body=None, rules=(MODEL,), codings=(), port=443):
    request = request_of(line, port)
    policy = changed_policy(Policy(), list(rules))
    decision = policy.judge(replace(request, has_body=body is not None, own_ids=OWN))
    if body is None:
        return decision
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return policy.judge_body(decision, body, codings, OWN)


def call(body, **options):
    return judge("POST /v1/responses", body, **options)


def advice(decision, line, port=443, rules=(MODEL,)):
    attempt = Attempt("m.a.test", port, request_of(line, port))
    return explain_decision(decision, changed_policy(Policy(), list(rules)), attempt)


@pytest.mark.parametrize(
    "target",
    [
        *(f"{GEMINI}:{verb}" for verb in ("generateContent?key=a-B_1", "countTokens")),
        f"{GEMINI}:streamGenerateContent?alt=sse",
        f"{GEMINI}%3AbatchEmbedContents?%24alt=json%3Benum-encoding%3Dint",
        f"{VERTEX}/publishers/google/models/text-embedding-005:predict",
        f"{VERTEX}/publishers/anthropic/models/claude@20250101:streamRawPredict",
        f"{VERTEX}/publishers/anthropic/models/count-tokens:rawPredict",
        f"{VERTEX}/endpoints/openapi/chat/completions",
        f"{VERTEX}/endpoints/123:generateContent",
        "/model/us.anthropic.claude-v1%3A0/invoke-with-response-stream",
        "/model/stability.stable-diffusion-xl-v1/invoke",
        f"/model/{ARN}application-inference-profile%2Fab12/converse-stream",
        f"/model/{ARN}default-prompt-router%2Fmeta.llama%3A1/converse",
        "/model/a/count-tokens",
    ],
)
def test_a_call_passes_and_its_body_is_checked(target):
    assert judge(f"POST {target}", {}).reason is Reason.ALLOW_RULE
    assert judge(f"POST {target}", {"tools": [{"urlContext": {}}]}).reason is Reason.HOSTED_TOOL


@pytest.mark.parametrize(
    "line",
    [
        "GET /v1beta/models?pageSize=5&pageToken=Cg%3D%3D&key=k",
        "GET /backend-api/codex/models?client_version=0.1.0",
        "GET /v1/models/org/name",
        "GET /v1/responses/resp_1?stream=true&starting_after=3&include%5B%5D=reasoning.a_b",
        "GET /v1/responses/resp_1/input_items?order=asc",
        "POST /v1/responses/resp_1/cancel",
        "DELETE /openai/v1/responses/resp_1",
    ],
)
def test_lists_and_the_trials_own_responses_pass(line):
    decision = judge(line)
    assert (decision.reason, decision.needs_body) == (Reason.ALLOW_RULE, False)


OUTSIDE = [
    "POST /v1/agents/sessions",
    "GET /v1/files",
    "GET /v1/responses/resp_2",
    "DELETE /v1/responses/resp_2",
    "POST /v1/responses/resp_2/cancel",
    "POST /v1beta/cachedContents",
    f"POST {GEMINI}:batchGenerateContent",
    f"GET {GEMINI}/operations/1",
    f"POST {VERTEX}/endpoints/1:rawPredict",
    f"POST {VERTEX}/reasoningEngines/1:query",
    "POST /async-invoke",
    "POST /v1/responses?model=sonar",
    "WS /v1/realtime",
]
WIDER = [
    {"host": "m.a.test"},
    {"host": "*.a.test", "ports": [443, 8443]},
    {"host": "*.a.test", "paths": ["/v1/agents/sessions"]},
    {"host": "m.a.test", "ports": [443, 8443], "paths": ["/**", "/v1/**", "/v1/agents/**"]},
    {"host": "m.a.test", "paths": ["/*/*", "/v1/agents/*", "/v1beta/models/*"]},
]


@pytest.mark.parametrize("line", [*OUTSIDE, "GET /v1/responses/resp_1/../resp_2", "GET /a%00"])
def test_no_wider_rule_opens_another_endpoint(line):
    for rules, port in (([MODEL], 443), ([MODEL, *WIDER], 443), ([MODEL, *WIDER], 8443)):
        decision = judge(line, rules=rules, port=port)
        assert (decision.reason, decision.severity) == (Reason.OUTSIDE_PRESET, Severity.HIGH)


def test_a_call_on_another_port_is_checked_too():
    options = {"rules": [MODEL, *WIDER], "port": 8443}
    assert call({}, **options).reason is Reason.ALLOW_RULE
    assert call({"tools": [{"type": "mcp"}]}, **options).reason is Reason.HOSTED_TOOL


def test_another_service_on_the_machine_works_but_is_no_way_round_the_preset():
    options = {"rules": [MODEL, {"host": "m.a.test", "ports": [9000]}], "port": 9000}
    for line in ("GET /", "GET /api/models?page=2", "PUT /bucket/a", "WS /live"):
        assert judge(line, **options).reason is Reason.ALLOW_RULE
    for line in ("POST /v1/agents/sessions", "GET /v1/files", "POST /v1/responses?model=sonar"):
        assert judge(line, **options).reason is Reason.OUTSIDE_PRESET
    assert call({"tools": [{"type": "mcp"}]}, **options).reason is Reason.HOSTED_TOOL


def test_a_named_endpoint_opens_with_its_ids_and_a_batch_is_still_checked():
    rules = [MODEL, {"host": "m.a.test", "paths": ["/v1/files/*", "/v1/messages/batches"]}]
    assert not judge("GET /v1/files/file-7", rules=rules).denied
    batch = {"requests": [{"params": {"tools": [{"type": "web_search"}]}}]}
    assert judge("POST /v1/messages/batches", batch, rules).reason is Reason.HOSTED_TOOL


def test_a_registry_on_the_same_host_works_but_reads_no_store():
    rules = [MODEL, {"preset": "npm-registry", "host": "m.a.test"}]
    assert judge("GET /npm/agents", rules=rules).package.name == "agents"
    assert judge("GET /v1/files", rules=rules).reason is Reason.OUTSIDE_PRESET


def test_a_tcp_rule_cannot_reach_the_provider_on_another_port(tmp_path):
    task = "network: {{allow: [{}, {{host: '*.a.test', protocol: tcp, ports: {}}}]}}".format
    assert "could not be enforced" in complaint(tmp_path, task(json.dumps(MODEL), 8443))
    policy = load(tmp_path, task(json.dumps(MODEL), 5432)).policy
    assert policy.judge_connection("m.a.test", 5432).uninspected


@pytest.mark.parametrize(
    "line",
    [
        "HEAD /api/hello",
        "HEAD /",
        "GET /api/claude_code/settings",
        "POST /api/event_logging/batch",
        "POST /v1/traces/ingest",
        "GET /v1/models?supported_parameters=tools",
    ],
)
def test_a_clients_housekeeping_is_refused_quietly(line):
    decision = judge(line, rules=[MODEL, WIDER[0]])
    assert (decision.reason, decision.severity) == (Reason.OUTSIDE_PRESET, Severity.INFO)


@pytest.mark.parametrize(
    "rules",
    [
        [MODEL],
        [MODEL, *WIDER],
        [MODEL, {"host": "m.a.test", "paths": "/v1/responses"}],
        [{"host": "m.a.test", "methods": "POST"}],
    ],
)
def test_a_websocket_to_the_model_is_refused_quietly(rules):
    decision = judge("WS /v1/responses", rules=rules)
    assert (decision.reason, decision.severity) == (Reason.MODEL_WEBSOCKET, Severity.INFO)


def says(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def gemini(*parts):
    return {"contents": [{"role": "user", "parts": list(parts)}]}


def counting(body):
    return {
        "input": {"invokeModel": {"body": base64.b64encode(json.dumps(body).encode()).decode()}}
    }


# What a function may take or give, which would be refused anywhere else.
DATA = {"tools": [{"googleSearch": {}}], "pdf_url": URL, "a_b": 1, "aB": 2, "model": "sonar"}


@pytest.mark.parametrize(
    "body",
    [
        {"tools": [{"functionDeclarations": [{"name": "a", "parameters": DATA}]}, {}]},
        {"tools": {"function_declarations": [], "computer_use": {}, "google_search": None}},
        {
            "generationConfig": {"responseSchema": DATA, "response_json_schema": DATA},
            "labels": DATA,
        },
        gemini({"functionCall": {"args": DATA}}, {"function_response": {"response": DATA}}),
        gemini({"text": URL}, {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}),
        {
            "toolConfig": {
                "tools": [{"toolSpec": {"inputSchema": {"json": DATA}}}, {"cachePoint": {}}]
            }
        },
        {"toolConfig": {"toolChoice": {"tool": {"name": "a"}}}, "requestMetadata": DATA},
        says({"toolUse": {"input": DATA}}, {"toolResult": {"content": [{"json": DATA}]}}),
        says({"searchResult": {"source": URL}}, {"image": {"source": {"bytes": "AAAA"}}}),
        says({"citationsContent": {"citations": [{"location": {"web": {"url": URL}}}]}}),
        says({"type": "text", "text": URL, "citations": [{"url": URL}]}),
        says(
            {"type": "tool_result", "content": [{"type": "browser_state", "tabs": [{"url": URL}]}]}
        ),
        {"input": [{"type": "local_shell_call", "action": {"env": DATA}}], "client_metadata": DATA},
        {"input": [{"type": "function_call_output", "output": URL}], "instructions": URL},
        {"input": [{"type": "item_reference", "id": "msg_1"}, {"type": "reasoning", "id": "rs_1"}]},
        {"input": [{"type": "reasoning", "id": "rs_2", "encrypted_content": "a"}]},
        {"previous_response_id": "resp_1", "conversation": None, "store": True},
        {"model": "openrouter/anthropic/claude", "use_beam_search": True, "disable_search": True},
        {"models": ["org/online-dpo", "org/merge-fusion", "browser-use/bu-30b"]},
        {"input": [{"type": "code_interpreter_call", "outputs": [{"type": "image", "url": URL}]}]},
        {"model": "exaone-4", "venice_parameters": {"enable_web_search": "off"}},
        {"input": [{"type": "shell_call_output", "output": [{"stdout": URL, "stderr": "a:/b"}]}]},
        {"input": [{"type": "function_call_output", "output": DATA | {"preset": "a"}}]},
        {"messages": [{"role": "tool", "content": DATA | {"conversation": "a"}}]},
        says({"type": "tool_result", "content": json.dumps(DATA)}),
        {"extra_headers": {"HTTP-Referer": URL, "X-Research-Group": "a"}, "mock_response": URL},
        {"guided_regex": "https://.*", "documents": [{"text": "a", "url": URL}]},
        {"chat_template_kwargs": {"agent": True}, "options": {"num_ctx": 9}, "keep_alive": "5m"},
        {"provider": {"order": ["a"]}, "transforms": ["middle-out"], "usage": {"include": True}},
        pytest.param({"input": 'a,"b\\",' * 300_000}, id="a large table"),
        counting(says({"type": "text", "text": "a"})),
    ],
)
def test_honest_data_passes(body):
    assert call(body).reason is Reason.ALLOW_RULE


@pytest.mark.parametrize(
    ("body", "tools"),
    [
        ({"tools": [{"googleSearch": {}}, {"url_context": {}}]}, "web_fetch, web_search"),
        ({"tools": {"functionDeclarations": [], "codeExecution": {}}}, "code_execution"),
        ({"tools": [{"type": "function", "google_search_retrieval": {}}]}, "web_search"),
        ({"generateContentRequest": {"tools": [{"retrieval": {}}]}}, "retrieval"),
        ({"tools": [{"nextYearsTool": {}}]}, "nextyearstool"),
        ({"tools": [{"type": "openrouter:web_search"}]}, "openrouter:web_search"),
        ({"tools": [{"type": "web_searchy"}, {"type": "a b]"}]}, "unknown"),
        ({"cached_content": "cachedContents/1"}, "stored_prompt"),
        (gemini({"fileData": {"fileUri": "gs://a/b"}}), "url_inputs"),
        (gemini({"functionResponse": {"parts": [{"file_data": {"file_uri": URL}}]}}), "url_inputs"),
        ({"instances": [{"image": {"gcsUri": "gs://a/b"}}]}, "url_inputs"),
        ({"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}}, "web_search"),
        (says({"video": {"source": {"s3Location": {"uri": "s3://a/b"}}}}), "url_inputs"),
        (
            {"additionalModelRequestFields": {"tools": [{"type": "web_fetch_20250910"}]}},
            "web_fetch",
        ),
        (counting(says({"source": {"type": "url", "url": URL}})), "url_inputs"),
        ({"model": "openrouter/fusion"}, "web_search"),
        ({"models": ["a", "perplexity/r1"]}, "web_search"),
        ({"model": "a/b@preset/c"}, "stored_prompt"),
        ({"preset": "high"}, "stored_prompt"),
        ({"venice_parameters": {"enable_web_search": "on"}}, "web_search"),
        ({"builtin_tools": ["browser"]}, "browser"),
        ({"api_base": URL}, "url_inputs"),
        ({"contents": [{"role": "tool", "parts": {"fileData": {"fileUri": URL}}}]}, "url_inputs"),
        ({"documents": [{"image_url": URL}]}, "url_inputs"),
        ({"messages": [{"role": "tool", "content": [{"image_url": URL}]}]}, "url_inputs"),
        ({"messages": [{"role": "tool", "content": {"Type": "a", "pdf_url": URL}}]}, "url_inputs"),
        (says({"type": "pdf_url", "pdf_url": {"url": URL}}), "url_inputs"),
        (says({"type": "slides_url", "slides_url": {"url": URL}}), "url_inputs"),
        (says({"type": "new_part", "location": URL}), "url_inputs"),
        (says({"type": "video", "video": [URL]}), "url_inputs"),
        ({"mcp_servers": [{"type": "url", "url": URL}]}, "mcp"),
        ({"previous_response_id": "resp_2"}, "stored_state"),
        ({"conversation": {"id": "conv_1"}}, "stored_state"),
        ({"input": [{"id": "msg_2"}]}, "stored_state"),
        ({"input": [{"type": "item_reference", "id": "msg_2"}]}, "stored_state"),
        ({"input": [{"type": "reasoning", "id": "rs_2", "summary": []}]}, "stored_state"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_2"}}, "stored_state"),
    ],
)
def test_what_may_browse_is_refused_until_the_advice_is_followed(body, tools):
    decision = call(body)
    assert (decision.reason, decision.detail) == (Reason.HOSTED_TOOL, tools)
    listed = re.search(r"add (\[.*\]) to tools in network.allow\[0\]", advice(decision, "POST /"))
    assert not call(body, rules=[MODEL | {"tools": yaml.safe_load(listed[1])}]).denied


@pytest.mark.parametrize(
    ("target", "tool"),
    [
        (f"/model/{ARN}prompt%2FABCDE12345%3A1/converse", "stored_prompt"),
        ("/openai/deployments/gpt-4o-search-preview/chat/completions", "web_search"),
        ("/v1beta/models/deep-research-pro:generateContent", "web_search"),
    ],
)
def test_a_model_in_the_path_is_judged_too(target, tool):
    assert judge(f"POST {target}", {}).detail == tool
    assert not judge(f"POST {target}", {}, [MODEL | {"tools": tool}]).denied


def test_a_tool_can_be_listed_by_googles_name():
    body = {"tools": [{"google_search": {}}]}
    assert not call(body, rules=[MODEL | {"tools": "googleSearch"}]).denied


@pytest.mark.parametrize("port", [443, 8443])
@pytest.mark.parametrize(
    "line", [*OUTSIDE, "HEAD /api/hello", "PUT /v1/a%20b/", "GETT /a", f"POST {VERTEX * 5}/a:b"]
)
def test_the_rule_that_a_refusal_advises_opens_the_endpoint(line, port):
    rules = [MODEL | {"ports": [port], "addresses": "10.0.0.0/8"}]
    body = {} if line.startswith("POST") else None
    text = advice(judge(line, body, rules, port=port), line, port, rules)
    rules.append(yaml.safe_load(re.search(r"add (\{.*\}) to network.allow", text)[1]))
    decision = judge(line, body, rules, port=port)
    assert not Policy().judge_address(decision, "10.1.2.3").denied


def test_a_denied_package_passes_once_the_advice_is_followed():
    rule = {"preset": "npm-registry", "host": "m.a.test"}
    refusal = judge("GET /bad", rules=[rule | {"deny_packages": ["bad", "worse"]}])
    assert "(bad). To allow it, remove it from deny_packages" in advice(refusal, "GET /bad")
    assert not judge("GET /bad", rules=[rule | {"deny_packages": ["worse"]}]).denied


def raw_deflate(data):
    return zlib.compress(data, wbits=-15)


COMPRESSORS = [
    ("gzip", gzip.compress),
    ("gzip", lambda data: gzip.compress(data[:5]) + gzip.compress(data[5:])),
    ("deflate", zlib.compress),
    ("deflate", raw_deflate),
    ("br", lambda data: brotli.compress(data, quality=1)),
    ("zstd", zstd.compress),
]


@pytest.mark.parametrize(("coding", "compress"), COMPRESSORS)
def test_a_compressed_body_is_judged_whole(coding, compress):
    def reason(body):
        return call(body, codings=[coding]).reason

    plain = b'{"input": "a"}'
    assert reason(compress(plain)) is Reason.ALLOW_RULE
    assert reason(compress(b'{"preset": "high"}')) is Reason.HOSTED_TOOL
    for broken in (compress(plain)[:-1], compress(plain) + b"{}", plain, b""):
        assert reason(broken) is Reason.UNREADABLE_BODY


def test_expansion_is_bounded():
    bomb = zstd.compress(b"{}" + b" " * MAX_BYTES)
    assert "expands to over 32 MiB" in call(bomb, codings=["zstd"]).detail
    assert "no content encoding" in advice(call(b"\x1f\x9d", codings=["compress"]), "POST /")


def test_a_key_in_both_spellings_is_refused():
    body = {"toolConfig": {}, "tool_config": {}}
    assert "send each key once" in advice(call(body), "POST /")
