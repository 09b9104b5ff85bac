"""Evidence about one failed process -> its diagnosis."""

import re

from smrun.diagnose.frames import user_frame
from smrun.diagnose.model import Diagnosis, Evidence, Frame


def diagnose(evidence: Evidence) -> Diagnosis:
    text = evidence.record or evidence.output
    found = re.findall(r'File "(.+)", line (\d+),? in (.+)', text)
    frame = user_frame([Frame(file, int(line), name) for file, line, name in found], evidence.code_dir)
    if evidence.signal:
        cause = "host-oom" if evidence.oom_killed else "unknown"
        return Diagnosis(cause=cause, error=f"The process was killed by {evidence.signal}.", frame=frame)
    if not found:
        return Diagnosis(cause="unknown", error=f"The process exited with code {evidence.exit_code}.")
    error = text.strip().splitlines()[-1]
    if re.search(r"gloo.*Connection (closed|reset) by peer", text):
        return Diagnosis(cause="peer-lost", error=error, frame=frame, secondary=True, curable=True)
    return Diagnosis(cause="user-script-error", error=error, frame=frame)
