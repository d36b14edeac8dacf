//! Finds the cluster as kubectl does.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use kube::config::{KubeConfigOptions, Kubeconfig};

use super::rest::Rest;

/// The flags that choose a cluster.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct ClusterArgs {
    /// Kubeconfig file [default: $KUBECONFIG, ~/.kube/config, then the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Kubeconfig context to use instead of the current one
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

impl ClusterArgs {
    pub async fn connect(&self) -> Result<Rest> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let config = match self.kubeconfig_paths().as_slice() {
            [] => kube::Config::incluster().map_err(|_| match kubeconfig_variable() {
                Some(list) => {
                    anyhow!("KUBECONFIG is {list:?}, but there is no such file; correct it or pass --kubeconfig")
                }
                None => anyhow!("found no cluster; pass --kubeconfig or set KUBECONFIG"),
            })?,
            paths => {
                let mut merged = Kubeconfig::default();
                for path in paths {
                    merged = merged.merge(read_kubeconfig(path)?)?;
                }
                kube::Config::from_custom_kubeconfig(merged, &options)
                    .await
                    .context("cannot use the kubeconfig; check it with `kubectl config get-contexts`")?
            }
        };
        Rest::from_config(config)
    }

    fn kubeconfig_paths(&self) -> Vec<PathBuf> {
        if let Some(path) = &self.kubeconfig {
            return vec![path.clone()];
        }
        let mut paths: Vec<PathBuf> = match kubeconfig_variable() {
            Some(list) => std::env::split_paths(&list).collect(),
            None => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
        };
        paths.retain(|path| path.is_file());
        paths
    }
}

fn kubeconfig_variable() -> Option<std::ffi::OsString> {
    std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty())
}

fn read_kubeconfig(path: &Path) -> Result<Kubeconfig> {
    // The parser's message quotes the file, and the file holds credentials.
    Kubeconfig::read_from(path).or_else(|_| {
        Kubeconfig::from_yaml(&crate::files::read_text(path)?).map_err(|_| {
            let path = path.display();
            anyhow!("{path} is not a kubeconfig; check it with `kubectl --kubeconfig {path} config view`")
        })
    })
}
