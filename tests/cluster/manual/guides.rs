//! Follows each guide in `docs/guides` on a `berth sandbox`, which is `--busy` if the guide says so.
//!
//! Every `sh` block is run, and every command in it must succeed. A `text` block is what the `sh`
//! block before it must print. Guides run side by side, so each has its own names for things.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth::sandbox::Binaries;
use regex::Regex;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::{pages, parts};
use crate::support::BERTH;

/// What may differ from the output that a block shows, by the words on its fence.
fn varies(fence: &str) -> Option<Vec<(Regex, &'static str)>> {
    let patterns: &[_] = match fence {
        // As the guides' index tells the reader.
        "text" => &[
            (r"\w{3} \d{4}-\d\d-\d\d [\d:]{8} [A-Z+\d-]+", "<date>"),
            // Kubernetes makes random endings from these characters.
            (r"-[bcdfghjklmnpqrstvwxz24-9]{5}\b", "-<random>"),
            (r"\b(\d+[dhms])+\b", "<time>"),
            (r"( \d+)? node-\d+", " <seat and node>"),
        ],
        // Made-up history follows the clock. A bar for a wait of 0 s is empty.
        "text figures-vary" => &[(r"\b(\d+[dhms])+\b", "<time>"), (r"\d+(\.\d+)?", "<number>"), ("[·▁-█]+", "")],
        "text exact" => &[],
        _ => return None,
    };
    Some(patterns.iter().map(|(pattern, name)| (Regex::new(pattern).unwrap(), *name)).collect())
}

/// Whether `printed` is what the guide shows, but for its layout and what varies. `…` stands for any words.
fn agrees(shown: &str, printed: &str, varies: &[(Regex, &str)]) -> bool {
    let spaced = |text: &str| text.split_whitespace().map(|word| format!("{word} ")).collect::<String>();
    let steady = |text: String, (pattern, name): &(Regex, &str)| pattern.replace_all(&text, *name).into_owned();
    let words = |text: &str| spaced(&varies.iter().fold(spaced(text), steady));
    let pieces: Vec<_> = shown.split('…').map(|piece| regex::escape(&words(piece))).collect();
    Regex::new(&format!("^{}$", pieces.join("(.* )?"))).unwrap().is_match(&words(printed))
}

/// A newcomer's second terminal.
struct Terminal<'a> {
    kubeconfig: &'a str,
    path: String,
}

impl Terminal<'_> {
    async fn run(&self, folder: &Path, script: &str) -> Result<String> {
        let mut shell = Command::new("bash");
        shell.args(["-euo", "pipefail", "-c", &format!("exec 2>&1\n{script}")]).current_dir(folder);
        shell.env_clear().env("KUBECONFIG", self.kubeconfig).env("PATH", &self.path);
        shell.env("HOME", folder).env("LANG", "C.UTF-8").stdin(Stdio::null()).kill_on_drop(true);
        let ended = tokio::time::timeout(Duration::from_secs(90), shell.output()).await;
        let output = ended.context("it did not end")??;
        let printed = String::from_utf8(output.stdout)?;
        ensure!(output.status.success(), "it failed, after printing:\n{printed}");
        Ok(printed)
    }

    async fn follow(&self, guide: &Path) -> Result<()> {
        let folder = tempfile::tempdir()?;
        let (mut printed, mut checked) = (None, 0);
        for part in parts(guide) {
            let place = format!("{}:{}", guide.display(), part.line);
            match part.language.as_deref() {
                None => {}
                Some("sh") => printed = Some(self.run(folder.path(), &part.text).await.context(place)?),
                Some(fence) => {
                    let varies = varies(fence).with_context(|| {
                        format!("{place}: a guide has only sh and text blocks, so that all are checked")
                    })?;
                    let printed = printed.take().with_context(|| format!("{place}: no command prints this"))?;
                    let is_shown = agrees(&part.text, &printed, &varies);
                    ensure!(is_shown, "{place}: the command printed this instead:\n{printed}");
                    checked += 1;
                }
            }
        }
        ensure!(checked > 0, "{} shows no output", guide.display());
        Ok(())
    }
}

async fn follow_guides(busy: bool) {
    let programs = Binaries::from_environment().await.unwrap().path("");
    let mut sandbox = Command::new(BERTH);
    sandbox.arg("sandbox").args(busy.then_some("--busy")).arg("--bin-dir").arg(&programs);
    sandbox.stdout(Stdio::piped()).stderr(Stdio::null());
    let mut sandbox = sandbox.kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(sandbox.stdout.take().unwrap()).lines();
    let export = lines.next_line().await.unwrap().expect("the sandbox did not start");
    let (berth, system) = (Path::new(BERTH).parent().unwrap(), std::env::var("PATH").unwrap());
    let terminal = Terminal {
        kubeconfig: export.strip_prefix("export KUBECONFIG=").unwrap(),
        path: format!("{}:{}:{system}", berth.display(), programs.display()),
    };

    let mut guides = pages("docs/guides");
    guides.retain(|page| {
        let wants_busy = std::fs::read_to_string(page).unwrap().contains("`berth sandbox --busy`");
        !page.ends_with("README.md") && wants_busy == busy
    });
    assert!(!guides.is_empty());
    let results = futures::future::join_all(guides.iter().map(|guide| terminal.follow(guide))).await;
    let failures: Vec<_> = results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[tokio::test]
async fn the_guides_for_an_empty_sandbox_work_as_written() {
    follow_guides(false).await;
}

#[tokio::test]
async fn the_guides_for_a_busy_sandbox_work_as_written() {
    follow_guides(true).await;
}

#[test]
fn a_fence_says_which_figures_must_agree() {
    let agree = |shown| {
        ["text exact", "text", "text figures-vary"]
            .map(|fence| agrees(shown, "12 49% 4m40s ███ today", &varies(fence).unwrap()))
    };
    assert_eq!(agree("12  49%  4m40s  ███  today"), [true, true, true]);
    assert_eq!(agree("12 49% 5m ███ today"), [false, true, true]);
    assert_eq!(agree("12 51% 5m today"), [false, false, true]);
    assert_eq!(agree("12 51% 5m ███"), [false, false, false]);
}

#[test]
fn output_may_differ_only_in_what_varies() {
    let agrees = |shown, printed| agrees(shown, printed, &varies("text").unwrap());
    let printed = "2 of 2 used\n\n  a/job-x7k2q  1  node-3  1m5s\nlast";
    for shown in ["2 of 2 used a/job-bbbbb 0 node-1 2s last", "2 of 2 used\n…", "…\nlast", "… 2 of … 2 used … last …"]
    {
        assert!(agrees(shown, printed), "{shown}");
    }
    for shown in ["1 of 2 used\n…", "2 of 2 used", "…\nb/job-x7k2q\n…", "…\nlast\n…\nused\n…", "…\nast", ""]
    {
        assert!(!agrees(shown, printed), "{shown}");
    }
}
