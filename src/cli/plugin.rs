//! Running under kubectl: as the plugin `kubectl-berth`, and as its completer `kubectl_complete-berth`.

use std::ffi::OsString;
use std::path::Path;

fn called_as(name: &str) -> bool {
    std::env::args_os().next().is_some_and(|program| Path::new(&program).file_name() == Some(name.as_ref()))
}

/// What the user typed to get here.
pub fn program() -> &'static str {
    if called_as("kubectl-berth") { "kubectl berth" } else { "berth" }
}

/// The process's arguments, as the parser wants them.
pub fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    if called_as("kubectl_complete-berth") {
        arguments.splice(1..1, ["__complete".into(), "--".into()]);
    }
    command_first(arguments.get_mut(1..).unwrap_or_default());
    arguments
}

/// kubectl takes its cluster flags before the command as well as after it.
pub fn command_first<T: AsRef<std::ffi::OsStr>>(words: &mut [T]) {
    let mut at = 0;
    while let Some(word) = words.get(at).and_then(|word| word.as_ref().to_str()) {
        let flag = word.split('=').next().unwrap_or_default();
        if ["-n", "--namespace", "--context", "--kubeconfig"].contains(&flag) {
            at += if flag == word { 2 } else { 1 };
        } else if word.starts_with("-n") || ["-A", "--all-namespaces"].contains(&word) {
            at += 1;
        } else if word.starts_with('-') {
            return;
        } else {
            return words[..=at].rotate_right(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cluster_flags_may_come_before_the_command() {
        for (typed, parsed) in [
            ("-n a --context=b explain p", "explain -n a --context=b p"),
            ("-na -A status", "status -na -A"),
            ("status -n a", "status -n a"),
            ("--help status", "--help status"),
            ("-n", "-n"),
        ] {
            let mut words: Vec<&str> = typed.split(' ').collect();
            command_first(&mut words);
            assert_eq!(words.join(" "), parsed);
        }
    }
}
