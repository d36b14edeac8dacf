//! Writes certificate files so that no reader sees half of one.

use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{FILES, Files};

/// The link through which every file is reached, as in a mounted Secret.
const CURRENT: &str = "..berth";

/// Replaces the file in one step, readable by its owner alone.
pub fn write(dir: &Path, name: &str, text: &str) -> Result<()> {
    let replace = || -> Result<()> {
        std::fs::create_dir_all(dir)?;
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(text.as_bytes())?;
        file.persist(dir.join(name))?;
        Ok(())
    };
    replace().with_context(|| format!("cannot write {}", dir.join(name).display()))
}

/// Fails if [`swap`] would replace a file that it did not write.
pub fn ensure_ours(dir: &Path) -> Result<()> {
    for (name, path) in FILES.map(|name| (name, dir.join(name))) {
        ensure!(
            path.symlink_metadata().is_err() || path.read_link().is_ok_and(|to| to == Path::new(CURRENT).join(name)),
            "{} exists; drop --cert-secret to use it, or give --cert-dir an empty folder",
            path.display()
        );
    }
    Ok(())
}

/// Replaces all of [`FILES`] in one step, so that a certificate and its key change together.
pub fn swap(dir: &Path, files: &Files) -> Result<()> {
    let wanted = || files.iter().filter(|(name, _)| FILES.contains(&name.as_str()));
    if wanted().all(|(name, text)| std::fs::read_to_string(dir.join(name)).is_ok_and(|written| written == *text)) {
        return Ok(());
    }
    let version = format!("{CURRENT}-{}", crate::api::keys::fresh_value());
    wanted().try_for_each(|(name, text)| write(&dir.join(&version), name, text))?;
    let relink = || -> std::io::Result<()> {
        let (current, staged) = (dir.join(CURRENT), dir.join(format!("{version}.link")));
        let previous = current.read_link();
        symlink(&version, &staged)?;
        std::fs::rename(&staged, &current)?;
        for name in FILES.iter().filter(|name| !dir.join(name).is_symlink()) {
            symlink(Path::new(CURRENT).join(name), dir.join(name))?;
        }
        previous.map_or(Ok(()), |previous| std::fs::remove_dir_all(dir.join(previous)))
    };
    relink().with_context(|| format!("cannot replace the certificates in {}", dir.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_swap_leaves_no_old_key_and_writes_no_authority_key() {
        let dir = tempfile::tempdir().unwrap();
        for text in ["first", "second"] {
            ensure_ours(dir.path()).unwrap();
            let files = FILES.iter().chain(&["ca.key"]).map(|name| (name.to_string(), text.into())).collect();
            swap(dir.path(), &files).unwrap();
            assert_eq!(std::fs::read_to_string(dir.path().join("tls.key")).unwrap(), text);
            assert_eq!(dir.path().read_dir().unwrap().count(), FILES.len() + 2);
            assert_eq!(dir.path().join(CURRENT).read_dir().unwrap().count(), FILES.len());
        }
    }

    #[test]
    fn files_of_the_users_own_are_not_ours() {
        let dir = tempfile::tempdir().unwrap();
        write(dir.path(), "tls.key", "theirs").unwrap();
        assert!(ensure_ours(dir.path()).unwrap_err().to_string().contains("tls.key exists"));
    }
}
