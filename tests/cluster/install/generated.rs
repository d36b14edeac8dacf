//! One source of truth: the code gives the chart its `generated` files, and the chart gives
//! kustomize its base and optional parts. This makes all of them, and compares or rewrites.

use std::collections::BTreeMap;

use super::*;

const REGENERATE: &str = "BERTH_REGENERATE=1 cargo test --test cluster install::generated";
const FOLDERS: [&str; 3] = ["chart/generated", "base", "optional"];

/// Texts by path, below some folder.
type Tree = BTreeMap<PathBuf, String>;

#[tokio::test]
async fn the_manifests_are_what_the_code_and_the_chart_give() {
    let wanted = generate().await;
    let root = Path::new(MANIFESTS);
    let committed = || FOLDERS.iter().flat_map(|folder| read_tree(root, folder.as_ref())).collect::<Tree>();
    if std::env::var_os("BERTH_REGENERATE").is_some() {
        committed().keys().filter(|path| !wanted.contains_key(*path)).for_each(|path| {
            std::fs::remove_file(root.join(path)).unwrap();
        });
        write_tree(root, &wanted);
    }
    let committed = committed();
    let mut stale: Vec<_> = wanted.keys().chain(committed.keys()).collect();
    stale.retain(|path| wanted.get(*path) != committed.get(*path));
    stale.sort();
    stale.dedup();
    assert!(stale.is_empty(), "in manifests/, these are out of date: {stale:?}\nRun: {REGENERATE}");
}

async fn generate() -> Tree {
    let from_code = berth::sandbox::chart_files().unwrap().into_iter();
    let mut tree: Tree = from_code.map(|(file, text)| (Path::new(FOLDERS[0]).join(file), headed(&text))).collect();
    let scratch = tempfile::tempdir().unwrap();
    write_tree(scratch.path(), &read_tree(MANIFESTS.as_ref(), "chart".as_ref()));
    write_tree(scratch.path(), &tree);
    let chart = scratch.path().join("chart");
    let render = async |values| render(&chart, &values, berth::sandbox::DEFAULT_VERSION).await.unwrap();

    let base = render(json!({})).await;
    let mut files = by_template(&base);
    // The kustomization takes these straight from the chart's folder.
    files.remove("crds.yaml");
    let restricted = json!({"metadata": {"labels": {
        "pod-security.kubernetes.io/enforce": "restricted",
        "pod-security.kubernetes.io/warn": "restricted",
    }}});
    files.insert("namespace.yaml".into(), yaml(&merged(namespace("berth-system"), restricted)));
    let resources: Vec<&String> = files.keys().collect();
    let index =
        json!({"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization", "resources": resources});
    files.insert("kustomization.yaml".into(), yaml(&index));
    tree.extend(files.iter().map(|(file, text)| (Path::new("base").join(file), headed(text))));

    for (part, values) in optional_parts() {
        let files = component(&base, &render(values).await);
        tree.extend(files.iter().map(|(file, text)| (Path::new("optional").join(part).join(file), headed(text))));
    }
    tree
}

/// Each kustomize component, and the chart's values that it stands for.
pub fn optional_parts() -> [(&'static str, Value); 3] {
    [
        ("dra-eviction", json!({"eviction": {"dra": true}})),
        ("volumes", json!({"volumes": {"providers": ["aws", "gce", "azure"]}})),
        ("rancher", json!({"rancher": {"configSecret": "berth-rancher", "autoscaler": true}})),
    ]
}

/// The files of a component that turns the rendering `base` into `wanted`.
fn component(base: &str, wanted: &str) -> BTreeMap<String, String> {
    let (in_base, mut files) = (by_template(base), by_template(wanted));
    files.retain(|file, _| !in_base.contains_key(file));
    let mut index = json!({"apiVersion": "kustomize.config.k8s.io/v1alpha1", "kind": "Component"});
    if !files.is_empty() {
        index["resources"] = json!(files.keys().collect::<Vec<_>>());
    }
    let (wanted, mut patches) = (documents(wanted), Vec::new());
    for old in documents(base) {
        let kind = text(&old["kind"]);
        let operations = additions("", &old, find(&wanted, kind, name(&old)).unwrap());
        if !operations.is_empty() {
            let file = format!("{}-patch.yaml", kind.to_lowercase());
            patches.push(json!({"target": {"kind": kind, "name": name(&old)}, "path": file}));
            files.insert(file, yaml(&operations.into()));
        }
    }
    index["patches"] = patches.into();
    files.insert("kustomization.yaml".into(), yaml(&index));
    files
}

/// A JSON patch that only appends to lists, so that components combine in any order.
fn additions(path: &str, old: &Value, new: &Value) -> Vec<Value> {
    match (old, new) {
        _ if old == new => Vec::new(),
        (Value::Object(old), Value::Object(new)) if old.keys().eq(new.keys()) => {
            old.iter().flat_map(|(key, value)| additions(&format!("{path}/{key}"), value, &new[key])).collect()
        }
        (Value::Array(old), Value::Array(new)) if old.len() <= new.len() => {
            let inside =
                old.iter().enumerate().flat_map(|(at, item)| additions(&format!("{path}/{at}"), item, &new[at]));
            let append = |item| json!({"op": "add", "path": format!("{path}/-"), "value": item});
            inside.chain(new[old.len()..].iter().map(append)).collect()
        }
        _ => panic!("an optional part may only append to lists, but it changes {path}"),
    }
}

/// Helm's output, by the name of the template that each document came from.
fn by_template(output: &str) -> BTreeMap<String, String> {
    let mut files: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for document in output.split("---\n# Source: berth/templates/").skip(1) {
        let (file, body) = document.split_once('\n').unwrap();
        files.entry(file.into()).or_default().push(body.trim());
    }
    files.into_iter().map(|(file, bodies)| (file, bodies.join("\n---\n") + "\n")).collect()
}

fn yaml(value: &Value) -> String {
    serde_saphyr::to_string(value).unwrap()
}

fn headed(text: &str) -> String {
    format!("# Generated by: {REGENERATE}\n{text}")
}

fn read_tree(root: &Path, path: &Path) -> Tree {
    match root.join(path).read_dir() {
        Ok(entries) => entries.flat_map(|entry| read_tree(root, &path.join(entry.unwrap().file_name()))).collect(),
        Err(_) => std::fs::read_to_string(root.join(path)).map(|text| (path.into(), text)).into_iter().collect(),
    }
}

fn write_tree(root: &Path, tree: &Tree) {
    for (path, text) in tree.iter().map(|(path, text)| (root.join(path), text)) {
        // Some are compiled into the sandbox, so a needless write would cost a build.
        if std::fs::read_to_string(&path).ok().as_ref() != Some(text) {
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
    }
}
