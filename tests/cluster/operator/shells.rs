//! Berth as kubectl's plugin, in a shell's completion and on a terminal.

use std::io::Read;

use rustix::fs::{Mode, OFlags, open};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::*;

#[tokio::test]
async fn kubectl_and_bash_run_it_and_complete_names() {
    let lab = Lab::shared().await;
    let pool = lab.pool("seats", json!({"capacity": 1})).await;
    lab.create(lab.plain_pod("plain", json!({}))).await;
    let bin = tempfile::tempdir().unwrap();
    for link in ["berth", "kubectl-berth", "kubectl_complete-berth"] {
        std::os::unix::fs::symlink(BERTH, bin.path().join(link)).unwrap();
    }
    let run = async |program: &Path, arguments: &[&str]| {
        let mut command = command(program, &lab.sandbox.kubeconfig(), arguments);
        outcome(command.env("PATH", bin.path()).env("HOME", bin.path()).output().await).unwrap()
    };
    let (kubectl, id, pool) = (lab.sandbox.options().binaries.path("kubectl"), lab.id.as_str(), name(&pool));

    assert_contains(run(&kubectl, &["berth", "status", pool]).await, "0 of 1 used, 1 free");
    assert_contains(run(&kubectl, &["berth", "-n", id, "explain", "pod/plain"]).await, "asks for nothing");
    assert_contains(run(&kubectl, &["berth", "explain", "--help"]).await, "Usage: kubectl berth explain");
    std::fs::copy(lab.sandbox.kubeconfig(), bin.path().join("eks:prod")).unwrap();
    let file = format!("{}/eks:prod", bin.path().display());
    // The words as bash splits them, which is at `=` and `:` too. It prints the last word once completed.
    let script = r#"eval "$(berth completions bash)"; COMP_LINE=$1 COMP_POINT=${#1} spaced=${1//=/ = }
        read -ra COMP_WORDS <<<"${spaced//:/ : }"; [[ $1 == *' ' ]] && COMP_WORDS+=('')
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) piece=${1##*[ =:]} word=${1##* }
        function=$(complete -p berth); function=${function#*-F }; ${function% *} berth "$piece"
        echo "${word%"$piece"}$COMPREPLY""#;
    for (typed, offered) in [
        ("sta".to_owned(), "status"),
        ("--context arn:aws:iam::1:c sta".into(), "status"),
        ("status --wa".into(), "--watch"),
        ("status -o j".into(), "json"),
        ("manifests sch".into(), "scheduler"),
        (format!("status -w {id}-"), pool),
        (format!("explain -n {id} "), "plain"),
        (format!("--namespace={id} explain pod/"), "pod/plain"),
        (format!("explain --namespace={id} --output json pl"), "plain"),
        (format!("taint --dry-run {id}-"), pool),
        (format!("--kubeconfig {file} status {id}-"), pool),
        (format!("status --kubeconfig={file} {id}-"), pool),
        (format!("status --kubeconfig {}", file.trim_end_matches("od")), &file),
        (format!("status --kubeconfig {}", file.trim_end_matches("prod")), &file),
        (
            format!("status --kubeconfig {}/kubectl-", bin.path().display()),
            &format!("{}/kubectl-berth", bin.path().display()),
        ),
    ] {
        let words: Vec<&str> = ["__complete", "berth"].into_iter().chain(typed.split(' ')).collect();
        assert_eq!(run(&kubectl, &words).await.split(['\t', '\n']).next(), Some(offered), "kubectl berth {typed}");
        let line = format!("berth {typed}");
        assert_eq!(run("/bin/bash".as_ref(), &["--norc", "-c", script, "bash", &line]).await.trim(), offered, "{line}");
    }
}

/// Runs the command on a pseudo-terminal and returns what it drew. It is interrupted once it has drawn `enough`.
async fn on_terminal(mut command: Command, columns: u16, enough: Option<&'static str>) -> String {
    let terminal = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    grantpt(&terminal).and_then(|()| unlockpt(&terminal)).unwrap();
    let device = ptsname(&terminal, Vec::new()).unwrap();
    let device = open(device, OFlags::WRONLY | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty()).unwrap();
    tcsetwinsize(&device, Winsize { ws_row: 30, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    let mut child = command.env("TERM", "xterm").env("LANG", "C.UTF-8").stdout(device).spawn().unwrap();
    // It holds the terminal's other end open.
    drop(command);
    let pid = rustix::process::Pid::from_raw(child.id().unwrap() as i32).unwrap();
    let drawn = tokio::task::spawn_blocking(move || {
        let (mut terminal, mut drawn, mut buffer, mut enough) =
            (std::fs::File::from(terminal), Vec::new(), [0; 4096], enough);
        while let Ok(count @ 1..) = terminal.read(&mut buffer) {
            drawn.extend_from_slice(&buffer[..count]);
            if enough.take_if(|enough| String::from_utf8_lossy(&drawn).contains(*enough)).is_some() {
                rustix::process::kill_process(pid, rustix::process::Signal::INT).unwrap();
            }
        }
        String::from_utf8(drawn).unwrap()
    });
    assert!(tokio::time::timeout(std::time::Duration::from_secs(90), child.wait()).await.unwrap().unwrap().success());
    drawn.await.unwrap()
}

#[tokio::test]
async fn a_terminal_gets_colour_and_its_own_width_and_is_left_as_it_was() {
    let Shortage { lab, pool, .. } = Shortage::on(Lab::shared().await).await;
    let status = |more: &[&str]| command(BERTH, &lab.sandbox.kubeconfig(), &[&["status", name(&pool)], more].concat());
    assert_contains(on_terminal(status(&[]), 120, None).await, "\x1b[0;1;31mSTUCK");

    let mut plain = status(&[]);
    plain.env("NO_COLOR", "1");
    let narrow = on_terminal(plain, 36, None).await;
    assert!(narrow.contains('█') && narrow.contains("STUCK") && !narrow.contains('\x1b'), "{narrow}");
    assert!(narrow.lines().all(|line| line.chars().count() <= 36), "{narrow}");

    let watched = on_terminal(status(&["--watch"]), 80, Some("Ctrl-C stops")).await;
    assert!(watched.starts_with("\x1b[?1049h") && watched.ends_with("\x1b[?25h\x1b[?1049l"), "{watched:?}");
    assert_contains(watched, "patient");
}
