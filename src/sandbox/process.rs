//! Child processes, ports and a folder that never outlive their owner.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

/// A loopback port that no other sandbox on this machine will pick while this process lives.
pub fn free_port() -> Result<u16> {
    // The UDP port of the same number is the reservation. The range lies below the ports that
    // outgoing connections take, so a stopped program finds its port free when it starts again.
    static RESERVED: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());
    for port in std::iter::repeat_with(|| fastrand::u16(20_000..32_000)).take(1_000) {
        if let Ok(reservation) = UdpSocket::bind((Ipv4Addr::LOCALHOST, port))
            && TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
        {
            RESERVED.lock().push(reservation);
            return Ok(port);
        }
    }
    bail!("found no free port on 127.0.0.1 between 20000 and 32000")
}

/// A shell that runs `script` if this process dies without dropping the guard, even by SIGKILL.
struct DeathGuard(Child);

impl DeathGuard {
    fn new(script: &str, argument: impl AsRef<OsStr>) -> Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.arg("-c").arg(format!("read -r _; {script}")).arg(argument).process_group(0);
        Ok(Self(shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?))
    }
}

impl Drop for DeathGuard {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct ScratchDir {
    dir: tempfile::TempDir,
    _guard: DeathGuard,
}

impl ScratchDir {
    pub fn new() -> Result<Self> {
        use std::os::unix::fs::PermissionsExt;
        let private = std::fs::Permissions::from_mode(0o700);
        let dir = tempfile::Builder::new()
            .prefix("berth-sandbox-")
            .permissions(private)
            .tempdir()
            .context("cannot make a temporary folder; set TMPDIR")?;
        // The second attempt takes whatever a dying program wrote during the first.
        let guard = DeathGuard::new(r#"PATH=/bin:/usr/bin; rm -rf -- "$0"; sleep 1; rm -rf -- "$0""#, dir.path())?;
        Ok(Self { dir, _guard: guard })
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }
}

/// A program whose output goes to a log file. It is killed when this is dropped.
pub struct Process {
    program: PathBuf,
    arguments: Vec<OsString>,
    variables: Vec<(String, String)>,
    log: PathBuf,
    running: Mutex<Option<(Child, Option<DeathGuard>)>>,
}

impl Process {
    /// The program sees only `variables`, so that the user's proxies and cloud credentials cannot steer it.
    pub fn start(
        program: &Path,
        arguments: impl IntoIterator<Item = impl Into<OsString>>,
        variables: &[(&str, &str)],
        log: PathBuf,
    ) -> Result<Self> {
        let process = Self {
            program: program.into(),
            arguments: arguments.into_iter().map(Into::into).collect(),
            variables: variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect(),
            log,
            running: Mutex::new(None),
        };
        process.restart()?;
        Ok(process)
    }

    /// Kills the program if it runs, and starts it with the same arguments.
    pub fn restart(&self) -> Result<()> {
        self.kill();
        let log = File::options().create(true).append(true).open(&self.log)?;
        let child = Command::new(&self.program)
            .args(&self.arguments)
            .env_clear()
            .envs(self.variables.clone())
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot run {}", self.program.display()))?;
        let mut running = self.running.lock();
        let (child, guard) = running.insert((child, None));
        *guard = Some(DeathGuard::new(r#"kill -s KILL -- "-$0""#, child.id().to_string())?);
        Ok(())
    }

    /// SIGKILL, for the program and whatever it has started.
    pub fn kill(&self) {
        if let Some(group) = self.pid() {
            let _ = kill_process_group(group, Signal::KILL);
        }
        if let Some((mut child, guard)) = self.running.lock().take() {
            let _ = child.kill();
            drop(guard);
            let _ = child.wait();
        }
    }

    /// SIGTERM.
    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    pub fn pause(&self) {
        self.signal(Signal::STOP);
    }

    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    fn signal(&self, signal: Signal) {
        if let Some(pid) = self.pid() {
            let _ = kill_process(pid, signal);
        }
    }

    fn pid(&self) -> Option<Pid> {
        Pid::from_raw(self.id()?.try_into().ok()?)
    }

    /// The process id, while the program runs.
    pub fn id(&self) -> Option<u32> {
        self.exit_status().is_none().then(|| self.running.lock().as_ref().map(|(child, _)| child.id()))?
    }

    /// How the program ended, if it did by itself.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        let mut running = self.running.lock();
        let (child, guard) = running.as_mut()?;
        let status = child.try_wait().ok()??;
        // Its id may now be given to another process.
        *guard = None;
        Some(status)
    }

    pub fn ensure_running(&self) -> Result<()> {
        match self.exit_status() {
            Some(status) => {
                bail!("{} stopped ({status}). Its log ends:\n{}", self.program.display(), self.log_tail(15))
            }
            None => Ok(()),
        }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn log_tail(&self, count: usize) -> String {
        let log = self.log();
        let lines: Vec<&str> = log.lines().collect();
        lines[lines.len().saturating_sub(count)..].join("\n")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
