//! `berth borrow`, `extend` and `return`, as a user with `edit` in one namespace who may read Pools.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags, open};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use tokio::process::{Child, Command};

use super::*;

struct Borrower {
    lab: Lab,
    pool: Value,
    kubeconfig: PathBuf,
    grace: &'static str,
}

/// A command whose output is being collected.
struct Running {
    child: Child,
    output: Arc<Mutex<Vec<u8>>>,
}

impl Borrower {
    async fn new() -> Self {
        let lab = Lab::with_nodes(1).await;
        let pool = rigs(&lab, json!({"maxHoldSeconds": 10_800})).await;
        let pools = json!([{"apiGroups": ["berth.dev"], "resources": ["pools"], "verbs": ["get"]}]);
        let kubeconfig = crate::operator::account(&lab, "dev", pools).await;
        let account = format!("--serviceaccount={}:dev", lab.id);
        lab.kubectl(&["create", "rolebinding", "dev", "--clusterrole=edit", &account, "-n", &lab.id]).await.unwrap();
        let this = Self { lab, pool, kubeconfig, grace: "--grace=20s" };
        until("the roles", || async {
            this.run(&["return", "none"]).await.unwrap_err().contains("no claim").then_some(())
        })
        .await;
        this
    }

    fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .env_clear()
            .env("KUBECONFIG", &self.kubeconfig)
            .env("PATH", "/usr/bin:/bin")
            .kill_on_drop(true);
        command
    }

    async fn run(&self, arguments: &[&str]) -> Result<String, String> {
        outcome(self.command(&[&[BERTH, arguments[0], "-n", &self.lab.id], &arguments[1..]].concat()).output().await)
    }

    /// Borrows the rig `new` as the Claim `mine` for a script, in a session of its own.
    fn borrow_for(&self, script: &str, flags: &[&str]) -> Command {
        let borrow =
            [BERTH, "borrow", name(&self.pool), "-n", &self.lab.id, "--name=mine", "--select=name=new", self.grace];
        self.command(&[&["setsid"], flags, &borrow, &["--", "sh", "-c", script]].concat())
    }

    fn start(&self, script: &str) -> Running {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut command = self.borrow_for(script, &[]);
        Running::of(command.stderr(writer.try_clone().unwrap()).stdout(writer).spawn().unwrap(), reader)
    }

    /// On a terminal that it controls. Also returns the keyboard.
    fn start_on_terminal(&self, script: &str) -> (Running, std::fs::File) {
        let terminal = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        grantpt(&terminal).and_then(|()| unlockpt(&terminal)).unwrap();
        let device = ptsname(&terminal, Vec::new()).unwrap();
        let device = || open(&device, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty()).unwrap();
        let child =
            self.borrow_for(script, &["--ctty"]).stdin(device()).stdout(device()).stderr(device()).spawn().unwrap();
        let terminal = std::fs::File::from(terminal);
        (Running::of(child, terminal.try_clone().unwrap()), terminal)
    }

    fn mine(&self) -> Value {
        self.claim("mine")
    }

    fn claim(&self, name: &str) -> Value {
        json!({"apiVersion": "berth.dev/v1", "kind": "Claim", "metadata": {"namespace": self.lab.id, "name": name}})
    }
}

impl Running {
    fn of(child: Child, mut reader: impl Read + Send + 'static) -> Self {
        let output = Arc::new(Mutex::new(Vec::new()));
        let collected = output.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = reader.read(&mut buffer) {
                collected.lock().extend_from_slice(&buffer[..count]);
            }
        });
        Self { child, output }
    }

    /// Returns what follows.
    async fn until_printed(&self, part: &str) -> String {
        let printed = || String::from_utf8_lossy(&self.output.lock()).into_owned();
        let found = berth::sandbox::wait_for(part, || async {
            Ok(printed().split_once(part).map(|(_, rest)| rest.to_owned()))
        })
        .await;
        found.unwrap_or_else(|error| panic!("{error}; it printed: {}", printed()))
    }

    /// Returns the process ID that it prints.
    async fn until_started(&self) -> String {
        self.until_printed(" started").await;
        self.until_printed("pid ").await.split(' ').next().unwrap().into()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.child.id().unwrap() as i32).unwrap(), signal).unwrap();
    }

    async fn exit_code(&mut self) -> Option<i32> {
        tokio::time::timeout(std::time::Duration::from_secs(90), self.child.wait()).await.unwrap().unwrap().code()
    }
}

fn is_dead(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).ok().is_none_or(|stat| stat.contains(") Z"))
}

#[tokio::test]
async fn a_person_borrows_extends_and_returns_under_their_own_name() {
    let borrower = Borrower::new().await;
    let (lab, pool) = (&borrower.lab, name(&borrower.pool));
    for (flag, cause) in [
        ("--select=model=z", "model is one of x, y"),
        ("--select=a b", "character 3"),
        ("--count=4", "only 3"),
        ("--for=48h", "at most 3h"),
    ] {
        assert_contains(borrower.run(&["borrow", pool, flag]).await.unwrap_err(), cause);
    }
    let printed = borrower.run(&["borrow", pool, "--select=model=y", "--for=1h", "--name=mine"]).await.unwrap();
    assert!(printed.contains("_DEVICES='other'\n") && printed.contains("_FIRMWARE='3'\n"), "{printed}");
    let user = format!("system:serviceaccount:{}:dev", lab.id);
    assert_contains(lab.berth(&["status", pool]).await.unwrap(), &format!("borrowed by {user}"));

    let taken = lab.berth(&["borrow", pool, "-n", &lab.id, "--name=mine"]).await.unwrap_err();
    assert!(
        taken.contains(&format!("is taken in namespace {}, by a loan of {user}", lab.id)) && !taken.contains("role"),
        "{taken}"
    );
    assert_contains(borrower.run(&["borrow", pool, "--name=mine"]).await.unwrap_err(), "your own loan");
    for (shell, flag) in [("sh", "--for=48h"), ("bash", "--count=4"), ("bash", "--for=soon")] {
        let script = format!("set -e; eval \"$({BERTH} borrow {pool} -n {} {flag})\"; echo went on", lab.id);
        assert_contains(outcome(borrower.command(&[shell, "-c", &script]).output().await).unwrap_err(), "error: ");
    }

    let forged = json!({"spec": {"borrower": "someone"}});
    let waiting = lab.claim("forged", &borrower.pool, json!({})).await;
    let patch =
        ["patch", "claim", name(&waiting), "-n", &lab.id, "--type=merge", "--as", &user, "-p", &forged.to_string()];
    assert_contains(lab.kubectl(&patch).await.unwrap_err(), "your own name");

    assert!(!borrower.run(&["extend", "mine", "--for=1h"]).await.unwrap().contains("maxHoldSeconds"));
    assert_eq!(lab.reread(&borrower.mine()).await["spec"]["holdSeconds"], 7_200);
    assert_contains(borrower.run(&["extend", "mine", "--for=2h"]).await.unwrap(), "maxHoldSeconds");
    assert_contains(borrower.run(&["extend", "mine", "--for=1m"]).await.unwrap_err(), "still ends");
    assert_eq!(lab.reread(&borrower.mine()).await["spec"]["holdSeconds"], 10_800);
    assert_contains(borrower.run(&["return", "mine"]).await.unwrap(), "Returned");
    assert!(lab.holds(&borrower.pool).await.is_empty());

    let absent = json!({"spec": {"parametersRef": {"namespace": lab.id, "name": "absent"}}});
    lab.api.patch(&borrower.pool, absent).await.unwrap();
    assert_contains(borrower.run(&["borrow", pool, "--", "true"]).await.unwrap_err(), "parameters cannot be read");
}

#[tokio::test]
async fn on_a_terminal_it_shows_its_place_and_ctrl_c_gives_the_rig_back() {
    let borrower = Borrower::new().await;
    let (lab, pool) = (&borrower.lab, &borrower.pool);
    let holder = lab.until_bound(&lab.create(choosing(lab, "holder", pool, "name=new")).await).await;
    let (mut waiting, mut keyboard) = borrower.start_on_terminal("true");
    waiting.until_printed("Waiting, 1st in line").await;
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(waiting.exit_code().await, Some(1));
    lab.until_gone(&borrower.mine()).await;

    let (mut running, mut keyboard) =
        borrower.start_on_terminal("env; read word; trap 'exit 7' INT; echo got $word; read more");
    running.until_printed("Waiting").await;
    lab.finish(&holder).await;
    for part in ["new: firmware=2.10", "_DEVICES=new"] {
        running.until_printed(part).await;
    }
    keyboard.write_all(b"typed\n").unwrap();
    running.until_printed("got typed").await;
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(running.exit_code().await, Some(7));
    lab.until_gone(&borrower.mine()).await;
    lab.until_holds(pool, 0).await;
}

/// Its shell leaves behind a process that has no parent, has a session of its own, and ignores signals.
const WITH_A_DAEMON: &str = r#"(setsid sh -c 'trap "" HUP TERM; echo pid $$ started; exec sleep 300' &)"#;

#[tokio::test]
async fn after_kill_9_nothing_is_left_running_or_in_line_and_the_rig_comes_back_by_itself() {
    let borrower = Borrower::new().await;
    let (lab, pool) = (&borrower.lab, &borrower.pool);
    let (running, _keyboard) = borrower.start_on_terminal(&format!("trap '' HUP; {WITH_A_DAEMON}; exec sleep 300"));
    let daemon = running.until_started().await;
    let holder = lab.until_bound(&lab.create(choosing(lab, "holder", pool, "name=old")).await).await;
    let mut waiters = Vec::new();
    for claim in ["killed", "asleep", "patient"] {
        let (reader, writer) = std::io::pipe().unwrap();
        let words = [BERTH, "borrow", name(pool), "-n", &lab.id, "--select=name=old", "--name", claim];
        let child = borrower.command(&words).stderr(writer.try_clone().unwrap()).stdout(writer).spawn().unwrap();
        let waiter = Running::of(child, reader);
        waiter.until_printed("Waiting").await;
        waiters.push(waiter);
    }
    waiters[0].signal(Signal::KILL);
    waiters[1].signal(Signal::STOP);
    let next = lab.create(choosing(lab, "next", pool, "name=new")).await;
    lab.until(&borrower.mine(), "a renewal", |claim| claim["spec"]["holdSeconds"].as_u64() > Some(20)).await;
    lab.until_refused(&next, "").await;

    running.signal(Signal::KILL);
    lab.until_bound(&next).await;
    assert!(is_dead(&daemon));
    until_condition(lab, &borrower.mine(), "Allocated", "Expired").await;

    // Only the one that kept giving signs of life still has its place.
    lab.until_gone(&borrower.claim("killed")).await;
    lab.until_gone(&borrower.claim("asleep")).await;
    waiters[1].signal(Signal::CONT);
    waiters[1].until_printed("Joining the line again").await;
    lab.finish(&holder).await;
    assert!(!waiters[2].until_printed("_DEVICES='old'").await.contains("false"));
    assert_eq!(waiters[2].exit_code().await, Some(0));
    assert!(lab.reread(&borrower.claim("patient")).await["metadata"]["annotations"]["berth.dev/attended"].is_null());
    borrower.run(&["return", "patient"]).await.unwrap();
    assert_eq!(waiters[1].exit_code().await, Some(0));

    // The name of a loan that has ended is free, and its Claim goes after an hour.
    borrower.run(&["borrow", name(pool), "--name=mine"]).await.unwrap();
    lab.api.patch(&borrower.mine(), json!({"spec": {"holdSeconds": 1}})).await.unwrap();
    let ended = lab.until(&borrower.mine(), "its end", |claim| claim["status"]["devices"].is_null()).await;
    let hour_ago = jiff::Timestamp::now() - jiff::SignedDuration::from_hours(1);
    lab.api.patch_status(&ended, json!({"expiresAt": hour_ago})).await.unwrap();
    lab.until_gone(&borrower.mine()).await;
}

#[tokio::test]
async fn a_no_execute_taint_ends_a_loan_and_the_rig_is_kept_until_the_command_has_stopped() {
    let borrower = Borrower { grace: "--grace=40s", ..Borrower::new().await };
    let (lab, pool) = (&borrower.lab, name(&borrower.pool));
    borrower.run(&["borrow", pool, "--select=name=old", "--name=idle"]).await.unwrap();
    let (mut running, mut keyboard) =
        borrower.start_on_terminal("trap 'echo stopping; read word; exit' TERM; echo started; sleep 300 & wait");
    running.until_printed("started").await;
    let said = lab.berth(&["taint", pool, "broken:NoExecute"]).await.unwrap();
    assert!(said.contains("2 loans will end") && !said.contains("keep tainted"), "{said}");

    running.until_printed("stopping").await;
    lab.until(&borrower.claim("idle"), "its end", |claim| claim["status"]["devices"].is_null()).await;
    assert_contains(borrower.run(&["extend", "idle", "--for=1h"]).await.unwrap_err(), "has expired");
    let holds = lab.holds(&borrower.pool).await;
    assert!(holds.iter().any(|hold| hold["spec"]["device"] == "new" && hold["spec"]["freeAt"].is_null()));
    keyboard.write_all(b"\n").ok();
    running.until_printed(&format!("device new of pool {pool} has the taint broken:NoExecute")).await;
    assert_eq!(running.exit_code().await, Some(1));
    lab.until_holds(&borrower.pool, 0).await;
}

#[tokio::test]
async fn in_ci_signals_and_the_status_pass_through_and_a_lost_hold_stops_the_command() {
    let borrower = Borrower::new().await;
    let script = "trap 'exit 9' TERM; echo started; sleep 300 & wait";
    let mut cancelled = borrower.start(script);
    cancelled.until_printed("started").await;
    cancelled.signal(Signal::TERM);
    assert_eq!(cancelled.exit_code().await, Some(9));
    borrower.lab.until_gone(&borrower.mine()).await;

    let mut robbed = borrower.start("sh -c 'trap \"\" TERM; echo pid $$ started; exec sleep 300'; true");
    let deaf = robbed.until_started().await;
    borrower.lab.api.delete(&borrower.mine()).await.unwrap();
    borrower.lab.until_holds(&borrower.pool, 0).await;
    assert!(is_dead(&deaf), "its rig went back while it ran");
    robbed.until_printed("the command was stopped, since its Claim was deleted").await;
    assert_eq!(robbed.exit_code().await, Some(1));

    let mut untidy = borrower.start("(setsid sh -c 'echo pid $$ started; exec sleep 300 >&-' &) | head -n 1; exit 3");
    let daemon = untidy.until_started().await;
    assert_eq!(untidy.exit_code().await, Some(3));
    assert!(is_dead(&daemon));

    let pool = name(&borrower.pool);
    assert_contains(
        borrower.run(&["borrow", pool, "--for=2s", "--", "sleep", "300"]).await.unwrap_err(),
        "was stopped",
    );
    assert_contains(borrower.run(&["borrow", pool, "--", "no-such-program"]).await.unwrap_err(), "cannot run");
    borrower.lab.until_holds(&borrower.pool, 0).await;
}

#[tokio::test]
async fn loans_are_recalled_for_a_guarantee_and_the_borrower_has_a_minutes_warning() {
    let (borrower, owner) = (Borrower::new().await, Lab::with_nodes(1).await);
    let (lab, pool) = (&borrower.lab, &borrower.pool);
    let spec = json!({"preemption": "LowerPriority", "shares": [{"namespace": owner.id, "guaranteed": 3}]});
    lab.api.patch(pool, json!({"spec": spec})).await.unwrap();
    lab.until_observed(pool).await;
    borrower.run(&["borrow", name(pool), "--select=name=old", "--name=idle", "--for=2h"]).await.unwrap();
    let mut running = borrower.start("echo pid $$ started; exec sleep 300");
    let command = running.until_started().await;

    let (asked, guaranteed) = (std::time::Instant::now(), owner.ask("guaranteed", pool, 3).await);
    running.until_printed("warning: the loan is recalled").await;
    assert!(!is_dead(&command));
    lab.until_event(&borrower.claim("idle"), "Recalled", "within a minute").await;
    assert_contains(borrower.run(&["extend", "idle", "--for=1h"]).await.unwrap_err(), "was recalled");
    running.until_printed("was recalled for a team").await;
    assert!(is_dead(&command) && asked.elapsed().as_secs() >= 50, "it was stopped after {:?}", asked.elapsed());
    assert_eq!(running.exit_code().await, Some(1));
    owner.until_bound(&guaranteed).await;
    assert!(asked.elapsed().as_secs() >= 59);
    assert_contains(Lab::condition(&lab.reread(&borrower.claim("idle")).await, "Allocated"), "was recalled");
}
