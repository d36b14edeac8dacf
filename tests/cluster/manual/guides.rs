//! Follows each guide in `docs/guides` on one `berth sandbox`.
//!
//! Every `sh` block is run, and every command in it must succeed. A `text` block is what the `sh`
//! block before it must print. Guides run side by side, so each has its own names for things.

use std::path::Path;
use std::process::Stdio;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth::sandbox::Binaries;
use regex::Regex;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::{pages, parts};
use crate::support::BERTH;

/// What differs from run to run, as the guides' index tells the reader.
static VARIES: LazyLock<[(Regex, &str); 4]> = LazyLock::new(|| {
    [
        (r"\w{3} \d{4}-\d\d-\d\d [\d:]{8} [A-Z+\d-]+", "<date>"),
        // Kubernetes makes random endings from these characters.
        (r"-[bcdfghjklmnpqrstvwxz24-9]{5}\b", "-<random>"),
        (r"\b(\d+[dhms])+\b", "<time>"),
        (r"( \d+)? node-\d+", " <seat and node>"),
    ]
    .map(|(pattern, name)| (Regex::new(pattern).unwrap(), name))
});

/// The text without its layout and what varies.
fn steady(text: &str) -> String {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    VARIES.iter().fold(words, |text, (pattern, name)| pattern.replace_all(&text, *name).into_owned())
}

/// Whether `printed` is what the guide shows, where `…` stands for any words.
fn agrees(shown: &str, printed: &str) -> bool {
    let words = |text: &str| steady(text).split_whitespace().map(|word| format!("{word} ")).collect::<String>();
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
                Some(language) => {
                    ensure!(
                        language == "text",
                        "{place}: a guide has only sh and text blocks, so that all are checked"
                    );
                    let printed = printed.take().with_context(|| format!("{place}: no command prints this"))?;
                    ensure!(agrees(&part.text, &printed), "{place}: the command printed this instead:\n{printed}");
                    checked += 1;
                }
            }
        }
        ensure!(checked > 0, "{} shows no output", guide.display());
        Ok(())
    }
}

#[tokio::test]
async fn every_guide_works_as_written() {
    let programs = Binaries::from_environment().await.unwrap().path("");
    let mut sandbox = Command::new(BERTH);
    sandbox.arg("sandbox").arg("--bin-dir").arg(&programs).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut sandbox = sandbox.kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(sandbox.stdout.take().unwrap()).lines();
    let export = lines.next_line().await.unwrap().expect("the sandbox did not start");
    let (berth, system) = (Path::new(BERTH).parent().unwrap(), std::env::var("PATH").unwrap());
    let terminal = Terminal {
        kubeconfig: export.strip_prefix("export KUBECONFIG=").unwrap(),
        path: format!("{}:{}:{system}", berth.display(), programs.display()),
    };

    let guides: Vec<_> = pages("docs/guides").into_iter().filter(|page| !page.ends_with("README.md")).collect();
    assert!(!guides.is_empty());
    let results = futures::future::join_all(guides.iter().map(|guide| terminal.follow(guide))).await;
    let failures: Vec<_> = results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn output_may_differ_only_in_what_varies() {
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
