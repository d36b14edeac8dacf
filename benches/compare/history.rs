//! How long `berth what-if` and `berth usage` take for 100,000 holds.

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use base64::Engine;
use berth::sandbox::Sandbox;
use serde_json::{Value, json};

use crate::harness::{BERTH_PROGRAM, bare_options, create_all, pool};
use crate::results::{BERTH, Results};

/// Asks come at this pace, and last this long on average.
const APART: usize = 5;
const MEAN_SECONDS: usize = 500;

pub async fn round(shrink: usize, results: &mut Results) -> Result<()> {
    let holds = 100_000 / shrink;
    let sandbox = Sandbox::start(bare_options(0).await?).await?;
    sandbox.berth().process.kill();
    let (api, trace) = (sandbox.plane().objects().await?, sandbox.dir().join("trace.csv"));
    let mut time = |work: String, arguments: &[&str]| {
        let seconds = run(&sandbox.kubeconfig(), arguments, holds)?;
        results.record(&format!("{holds} holds: {work}"), "seconds", BERTH, seconds);
        anyhow::Ok(())
    };
    let capacities = |sizes: usize| {
        let wanted = MEAN_SECONDS / APART * (sizes + 1) / 2;
        [("enough", wanted * 11 / 10), ("half of what is wanted", wanted / 2)]
            .map(|(name, units)| (name, format!("--capacity={units}")))
    };

    for sizes in [1, 200] {
        let row = |span: Value| format!("{},{},{}\n", span["start"], span["held"], span["asked"]);
        let rows = String::from_iter(spans(holds, sizes, 1).into_iter().map(row));
        std::fs::write(&trace, format!("arrival,duration,count\n{rows}"))?;
        for (name, capacity) in capacities(sizes) {
            time(
                format!("a trace with counts up to {sizes}, {name}"),
                &["what-if", "--trace", &trace.to_string_lossy(), &capacity],
            )?;
        }
    }
    let pool = api.create(&pool(json!({"tokens": 1, "order": "FairShare"}))).await?;
    for namespaces in [10, 100] {
        for old in api.list("berth.dev/v1", "HistoryPage", "", "").await? {
            api.delete(&old).await?;
        }
        create_all(&api, pages(&spans(holds, 1, namespaces))?.into_iter()).await?;
        for (name, capacity) in capacities(1) {
            // Today's capacity is replayed too, unless it is the one that is asked for.
            api.patch_status(&pool, json!({"capacity": capacity["--capacity=".len()..].parse::<u32>()?})).await?;
            time(
                format!("history of {namespaces} namespaces by fair share, {name}"),
                &["what-if", "units", &capacity],
            )?;
        }
    }
    time("usage".into(), &["usage"])
}

fn run(kubeconfig: &Path, arguments: &[&str], holds: usize) -> Result<f64> {
    let began = Instant::now();
    let output = std::process::Command::new(BERTH_PROGRAM)
        .env("KUBECONFIG", kubeconfig)
        .args(arguments)
        .arg("-o=json")
        .output()?;
    let seconds = began.elapsed().as_secs_f64();
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout)?;
    let in_rows = report["rows"].as_array().into_iter().flatten().filter_map(|row| row["holds"].as_u64()).sum();
    ensure!(report["holds"].as_u64().unwrap_or(in_rows) == holds as u64, "it did not read every hold");
    Ok(seconds)
}

fn spans(holds: usize, sizes: usize, namespaces: usize) -> Vec<Value> {
    let first = jiff::Timestamp::now().as_second() as usize - holds * APART - 2 * MEAN_SECONDS;
    let mut random = fastrand::Rng::with_seed(1);
    let span = |at: usize| {
        let (units, namespace) = (random.usize(1..=sizes), format!("team-{}", random.usize(..namespaces)));
        let (start, held) = (first + at * APART, random.usize(1..2 * MEAN_SECONDS));
        json!({"pool": "units", "namespace": namespace, "units": units, "asked": units, "start": start, "held": held})
    };
    (0..holds).map(span).collect()
}

/// As the leader stores them.
fn pages(spans: &[Value]) -> Result<Vec<Value>> {
    let page = |name: &str, content: Value| {
        let mut deflated = flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::default());
        deflated.write_all(content.to_string().as_bytes())?;
        let spec = json!({"content": base64::prelude::BASE64_STANDARD.encode(deflated.finish()?)});
        Ok(json!({"apiVersion": "berth.dev/v1", "kind": "HistoryPage", "metadata": {"name": name}, "spec": spec}))
    };
    let (now, parts) = (jiff::Timestamp::now().as_second(), || spans.chunks(5_000).enumerate());
    let entries = parts().map(|(at, part)| {
        json!({"name": at.to_string(), "kind": "Spans", "from": part[0]["start"], "until": now, "bytes": 0})
    });
    let head = json!({"since": now, "written": now, "keptDays": 90, "pages": Vec::from_iter(entries)});
    parts().map(|(at, part)| page(&at.to_string(), json!(part))).chain([page("current", head)]).collect()
}
