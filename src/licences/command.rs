//! Runs a vendor's tool, and leaves nothing of it running when it is given up on.

use std::ffi::{OsStr, OsString};
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, Command};

use super::last_words;
use super::source::{MAX_BYTES, check_size};

/// A child that leads a process group, so that a wrapper script's children end with it.
struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        // There is an id only until the child is reaped, and until then no other group can have it.
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

/// Its standard output.
pub async fn run(program: &OsStr, arguments: &[OsString], partial_failures: &[i32]) -> Result<Vec<u8>> {
    let mut command = Command::new(program);
    command.args(arguments).env("LANG", "C").env("LC_ALL", "C").process_group(0).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let fix = "give the program's path and each argument as a word of its own, since no shell is used";
    let mut group = Group(command.spawn().with_context(|| format!("cannot start it; {fix}"))?);
    let (output, complaints) = tokio::try_join!(drain(group.0.stdout.take()), drain(group.0.stderr.take()))?;
    let status = group.0.wait().await?;
    let has_reported = status.success() || status.code().is_some_and(|code| partial_failures.contains(&code));
    if has_reported && !output.is_empty() {
        return Ok(output);
    }
    let said = [output, complaints].map(|bytes| last_words(&String::from_utf8_lossy(&bytes)));
    let said: Vec<_> = said.into_iter().filter(|words| !words.is_empty()).collect();
    let said = if said.is_empty() { "nothing".into() } else { said.join(", ") };
    let outcome = if status.success() { "gave no report".into() } else { format!("failed ({status})") };
    bail!("it {outcome}, and said {said}; check the command and the licence server")
}

async fn drain(pipe: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    pipe.context("its output is not connected")?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).await?;
    check_size(bytes.len())?;
    Ok(bytes)
}
