"""A W&B server on loopback, with as much of the protocol as the real client needs for a run, a sync and a sweep.

with WandbServer(tmp_path / "home") as server:
    subprocess.run(command, env=os.environ | server.environment)
    server.outage = True
    (run,) = server.runs.values()
"""

import gzip
import json
import os
import re
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HISTORY, SUMMARY, EVENTS = "wandb-history.jsonl", "wandb-summary.json", "wandb-events.jsonl"
ENTITY = "team"


class Refusal(Exception):
    """Its arguments are an HTTP status and a message."""


@dataclass
class ServerRun:
    id: str
    project: str
    fields: dict = field(default_factory=dict)
    """The last value given for `displayName`, `groupName`, `sweep`, `config` and so on."""
    state: str = "running"
    streams: dict = field(default_factory=lambda: defaultdict(dict))
    """Each streamed file's lines by their offset. A line sent to a used offset replaces the one there."""
    files: dict = field(default_factory=dict)
    alerts: list = field(default_factory=list)

    @property
    def history(self):
        return [json.loads(line) for line in self.lines(HISTORY)]

    @property
    def summary(self):
        return json.loads((self.lines(SUMMARY) or ["{}"])[-1])

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.fields.get("config", "{}")).items()}

    @property
    def curve(self):
        """The step and loss of each training row, in the order of arrival."""
        return [(row["trainer/global_step"], row["loss"]) for row in self.history if "loss" in row]

    def lines(self, name):
        return [line for _, line in sorted(self.streams[name].copy().items())]


class WandbServer:
    def __init__(self, home):
        self.home = Path(home)
        self.outage = False
        """While it is true, every request is answered with 503."""
        self.refused = ()
        """Requests whose path or operation holds one of these words get 400, which a client does not retry."""
        self.runs, self.artifacts, self.requests = {}, [], []
        self._deleted, self._sweep_command, self._trials = set(), [], []
        self._lock = threading.Lock()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.answer = self._answer
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        self.home.mkdir(parents=True, exist_ok=True)
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    @property
    def environment(self):
        """Variables that log a client in here, and keep it from every other host and from the user's files."""
        folders = {f"WANDB_{name}_DIR": str(self.home / name.lower()) for name in ("CONFIG", "CACHE", "DATA")}
        quick_retries = {
            f"WANDB_X_{client}_RETRY_WAIT_{bound}_SECONDS": "1"
            for client in ("GRAPHQL", "FILE_STREAM", "FILE_TRANSFER")
            for bound in ("MIN", "MAX")
        }
        return {
            "HOME": str(self.home),
            "NETRC": str(self.home / ".netrc"),
            "WANDB_DIR": str(self.home),
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": self.url,
            "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "1",  # The client takes less for unset.
            **folders,
            **quick_retries,
        }

    def sync(self, *folders):
        """Run `wandb sync` on every offline segment of these run folders."""
        segments = [str(path) for folder in folders for path in Path(folder).glob("wandb/offline-run-*")]
        if segments:
            command = [sys.executable, "-m", "wandb", "sync", *segments]
            subprocess.run(command, env=os.environ | self.environment, cwd=self.home, check=True, timeout=120)

    def delete(self, run_id):
        with self._lock:
            self._deleted.add(self.runs.pop(run_id).id)

    def sweep(self, command, trials):
        """The path of a sweep that hands its agent each of `trials`, a dictionary of parameters by run id."""
        self._sweep_command, self._trials = command, list(trials.items())
        return f"{ENTITY}/swept/sweep1"

    def _answer(self, path, body):
        with self._lock:
            request = json.loads(body) if path == "/graphql" else {}
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1] if request else path
            self.requests.append(operation)
            if self.outage:
                raise Refusal(503, "the service is unavailable")
            if any(word in operation for word in self.refused):
                raise Refusal(400, "the request is refused")
            if request:
                if not hasattr(self, f"_on_{operation}"):
                    raise Refusal(400, f"this server does not know {operation}")
                return {"data": getattr(self, f"_on_{operation}")(request.get("variables") or {})}
            if match := re.fullmatch(r"/files/[^/]+/[^/]+/([^/]+)/file_stream", path):
                return self._stream(self._run(match[1]), json.loads(body))
            if match := re.fullmatch(r"/upload/run/([^/]+)/(.+)", path):
                self._run(match[1]).files[match[2]] = body
            elif match := re.fullmatch(r"/upload/artifact/(\d+)/(.+)", path):
                self.artifacts[int(match[1])]["files"][match[2]] = body
            else:
                raise Refusal(404, f"this server does not know {path}")
            return {}

    def _run(self, run_id):
        if run_id not in self.runs:
            raise Refusal(404, f"run {run_id} not found")
        return self.runs[run_id]

    def _stream(self, run, request):
        for name, chunk in request.get("files", {}).items():
            run.streams[name].update(enumerate(chunk["content"], chunk["offset"]))
        if request.get("preempting"):
            run.state = "preempting"
        if request.get("complete"):
            unfinished = "preempted" if run.state == "preempting" else "failed"
            run.state = unfinished if request.get("exitcode") else "finished"
        return {"exitcode": None, "limits": {}}

    def _on_Viewer(self, _):
        user = {"id": "u", "entity": ENTITY, "username": "user", "name": "User", "email": None, "flags": "{}"}
        return {"viewer": user | {"admin": False, "deletedAt": None, "teams": {"edges": []}, "apiKeys": {"edges": []}}}

    _on_GetViewer = _on_GetDefaultEntity = _on_Viewer

    def _on_ServerFeaturesQuery(self, _):
        return {"serverInfo": {"features": []}}

    def _on_OrganizationCoreWeaveOrganizationID(self, _):
        return {"entity": {"organization": None}}

    def _on_RunResumeStatus(self, asked):
        run, bucket = self.runs.get(asked["name"]), None
        if run and run.project == asked["project"]:
            bucket = {
                "id": run.id,
                "name": run.id,
                "config": run.fields.get("config", "{}"),
                "summaryMetrics": json.dumps(run.summary),
                "historyLineCount": len(run.streams[HISTORY]),
                "historyTail": json.dumps(run.lines(HISTORY)[-1:]),
                "eventsLineCount": len(run.streams[EVENTS]),
                "eventsTail": json.dumps(run.lines(EVENTS)[-1:]),
                "logLineCount": 0,
                "tags": [],
                "wandbConfig": json.dumps({"t": 1} if "config" in run.fields else {}),
            }
        return {"model": {"id": "p", "name": asked["project"], "entity": {"id": "e", "name": ENTITY}, "bucket": bucket}}

    def _on_UpsertBucket(self, given):
        run_id = given.get("name") or given["id"]
        if run_id in self._deleted:
            raise Refusal(409, f"run {run_id} was previously created and deleted; try a new run name")
        run = self.runs.get(run_id)
        if run and given.get("project") not in (None, run.project):
            raise Refusal(400, "this server keeps an id in one project only")
        inserted, run = run is None, self.runs.setdefault(run_id, ServerRun(run_id, given.get("project")))
        run.fields |= {name: value for name, value in given.items() if value is not None}
        if given.get("host"):
            run.state = "running"
        bucket = {
            "id": run_id,
            "name": run_id,
            "displayName": run.fields.get("displayName"),
            "config": run.fields.get("config"),
            "sweepName": run.fields.get("sweep"),
            "project": {"id": "p", "name": run.project, "entity": {"id": "e", "name": ENTITY}},
            "historyLineCount": len(run.streams[HISTORY]),
        }
        return {"upsertBucket": {"bucket": bucket, "inserted": inserted}}

    def _on_CreateRunFiles(self, given):
        files = [{"name": name, "uploadUrl": f"{self.url}/upload/run/{given['run']}/{name}"} for name in given["files"]]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def _on_NotifyScriptableRunAlert(self, alert):
        """A title of over 64 characters is refused. No time passes here, so any wait hides a repeated title."""
        if len(alert["title"]) > 64:
            raise Refusal(400, "the title is longer than 64 characters")
        alerts = self._run(alert["runName"]).alerts
        if alert["waitDuration"] < 1000 or alert["title"] not in [earlier["title"] for earlier in alerts]:
            alerts.append({name: alert[name] for name in ("title", "text", "severity")})
        return {"notifyScriptableRunAlert": {"success": True}}

    def _on_CreateArtifact(self, given):
        given = given["input"]
        aliases = [alias["alias"] for alias in given.get("aliases") or []]
        metadata = json.loads(given.get("metadata") or "{}")
        self.artifacts.append(
            {"name": given["artifactCollectionName"], "aliases": aliases, "metadata": metadata, "files": {}}
        )
        artifact = {"id": str(len(self.artifacts) - 1), "state": "PENDING", "artifactSequence": {}}
        return {"createArtifact": {"artifact": artifact}}

    def _on_CreateArtifactManifest(self, given):
        url = f"{self.url}/upload/artifact/{given['artifactID']}/wandb_manifest.json"
        file = {"id": "f", "uploadUrl": url, "uploadHeaders": []}
        return {"createArtifactManifest": {"artifactManifest": {"id": given["artifactID"], "file": file}}}

    def _on_CreateArtifactFiles(self, given):
        nodes = [
            {
                "uploadUrl": f"{self.url}/upload/artifact/{file['artifactID']}/{file['name']}",
                "uploadHeaders": [],
                "artifact": {"id": file["artifactID"]},
            }
            for file in given["input"]["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}

    def _on_CommitArtifact(self, given):
        self.artifacts[int(given["artifactID"])]["committed"] = True
        return {"commitArtifact": {"artifact": {"id": given["artifactID"], "digest": "d"}}}

    def _on_ArtifactType(self, _):
        return {"project": {"artifact": None}}

    def _on_ArtifactByID(self, asked):
        described = {
            "id": asked["id"],
            "artifactSequence": {"name": self.artifacts[int(asked["id"])]["name"], "project": None},
            "artifactType": {"name": "model"},
            "state": "COMMITTED",
            "createdAt": "2026-01-01T00:00:00",
            "ttlIsInherited": False,
            "digest": "d",
        }
        counts = dict.fromkeys(("versionIndex", "ttlDurationSeconds", "size", "fileCount"), 0)
        unset = dict.fromkeys(("description", "metadata", "historyStep", "commitHash", "updatedAt"))
        return {"artifact": described | counts | unset | {"tags": [], "aliases": []}}

    def _on_Run(self, asked):
        run = self.runs.get(asked["name"])
        shown = run and {"name": run.id, "state": run.state, "summaryMetrics": json.dumps(run.summary)}
        return {"project": {"run": shown and shown | {"historyLineCount": len(run.streams[HISTORY])}}}

    def _on_SweepWithRuns(self, _):
        return {"project": {"sweep": {"config": json.dumps({"command": self._sweep_command}), "runs": {"edges": []}}}}

    def _on_CreateAgent(self, _):
        return {"createAgent": {"agent": {"id": "agent"}}}

    def _on_Heartbeat(self, given):
        commands = []
        if self._trials and not json.loads(given["runState"]):
            run_id, parameters = self._trials.pop(0)
            arguments = {key: {"value": value} for key, value in parameters.items()}
            commands = [{"type": "run", "run_id": run_id, "program": "", "args": arguments}]
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        try:
            status, answer = 200, self.server.answer(self.path, body)
        except Refusal as refusal:
            status, answer = refusal.args[0], {"errors": [{"message": refusal.args[1]}]}
        encoded = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(encoded)))
        with suppress(ConnectionError):  # The client was killed, or gave up.
            self.end_headers()
            self.wfile.write(encoded)

    do_PUT = do_GET = do_POST

    def log_message(self, *_):
        pass
