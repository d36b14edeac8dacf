//! `berth completions`, and the hidden command that its scripts and kubectl ask for candidates.
//!
//! The answer is in kubectl's format: one candidate to a line, with a description after a tab,
//! then `:4`, or `:0` if the shell should offer file names.

use std::time::Duration;

use anyhow::Result;
use clap::{Arg, Command, CommandFactory};

use crate::api::POOLS;
use crate::cluster::connect::ClusterArgs;
use crate::cluster::meta::MetaOnly;
use crate::cluster::rest::{NAMESPACES, PODS};

/// A cluster that does not answer must not hang the shell.
const PATIENCE: Duration = Duration::from_secs(3);

const BASH: &str = r#"_berth() {
    local typed=${COMP_LINE:0:COMP_POINT} words line
    read -ra words <<<"$typed"
    [[ $typed == *' ' ]] && words+=('')
    COMPREPLY=()
    while IFS= read -r line; do
        case $line in
            :0) compopt -o default 2>/dev/null ;;
            :*) ;;
            *) COMPREPLY+=("${line%%$'\t'*}") ;;
        esac
    done < <("$1" __complete -- "${words[@]:1}" 2>/dev/null)
}
complete -F _berth berth
"#;

const ZSH: &str = r#"#compdef berth
_berth() {
    local -a lines=("${(@f)$("$words[1]" __complete -- "${(@)words[2,CURRENT]}" 2>/dev/null)}")
    [[ $lines[-1] == :0 ]] && { _files; return }
    lines=("${(@)${(@)lines[1,-2]}/$'\t'/:}")
    _describe berth lines
}
if [[ $funcstack[1] == _berth ]]; then _berth; else compdef _berth berth; fi
"#;

const FISH: &str = r#"function __berth_complete
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    set -l lines ($words[1] __complete -- $words[2..] "$word" 2>/dev/null)
    if test "$lines[-1]" = :0
        __fish_complete_path "$word"
    else
        string match -v ':*' -- $lines
    end
end
complete -c berth -f -a '(__berth_complete)'
"#;

#[derive(clap::Args)]
#[command(after_help = "For this shell only:\n  source <(berth completions bash)\n  \
    source <(berth completions zsh)\n  berth completions fish | source")]
pub struct Args {
    shell: Shell,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Shell {
    Bash,
    Zsh,
    Fish,
}

pub fn run(args: &Args) -> Result<()> {
    super::print(match args.shell {
        Shell::Bash => BASH,
        Shell::Zsh => ZSH,
        Shell::Fish => FISH,
    })
}

#[derive(clap::Args)]
pub struct Typed {
    /// The words after the program's name. The last, which may be empty, is being completed.
    words: Vec<String>,
}

pub async fn complete(Typed { mut words }: Typed) -> Result<()> {
    let partial = words.pop().unwrap_or_default();
    super::plugin::command_first(&mut words);
    let mut root = super::Cli::command();
    root.build();
    let line = Line::read(&root, &words);
    let candidates = match line.awaited {
        Some(arg) if line.flag_is_open || !partial.starts_with('-') => {
            let is_path = |name: &clap::builder::Str| ["FILE", "DIR"].contains(&name.as_str());
            if arg.get_value_names().is_some_and(|names| names.iter().any(is_path)) {
                return super::print(":0\n");
            }
            let fixed = arg.get_possible_values().into_iter().map(|value| value.get_name().to_owned());
            let live = tokio::time::timeout(PATIENCE, line.names(arg, &partial)).await;
            fixed.chain(live.ok().flatten().unwrap_or_default()).collect()
        }
        _ if partial.starts_with('-') => {
            let flags = line.command.get_arguments().filter(|arg| !arg.is_hide_set());
            flags.filter_map(|arg| Some(described(&format!("--{}", arg.get_long()?), arg.get_help()))).collect()
        }
        _ => {
            let commands = line.command.get_subcommands().filter(|command| !command.is_hide_set());
            commands.map(|command| described(command.get_name(), command.get_about())).collect::<Vec<_>>()
        }
    };
    let matching = candidates.iter().filter(|candidate| candidate.starts_with(&partial));
    super::print(&(matching.map(|candidate| format!("{candidate}\n")).collect::<String>() + ":4\n"))
}

fn described(word: &str, help: Option<&clap::builder::StyledStr>) -> String {
    let help = help.map(ToString::to_string).unwrap_or_default();
    format!("{word}\t{}", help.split(['\n', '[']).next().unwrap_or_default()).trim_end().into()
}

/// What the finished words of a command line say.
struct Line<'a> {
    command: &'a Command,
    /// The argument that the next word would be a value of.
    awaited: Option<&'a Arg>,
    flag_is_open: bool,
    /// By the argument's id.
    values: Vec<(&'a str, &'a str)>,
}

impl<'a> Line<'a> {
    fn read(mut command: &'a Command, words: &'a [String]) -> Self {
        let (mut open, mut positionals, mut values) = (None::<&Arg>, 0, Vec::new());
        for word in words {
            if let Some(arg) = open.take() {
                values.push((arg.get_id().as_str(), word.as_str()));
            } else if word.starts_with('-') {
                let (flag, value) =
                    word.split_once('=').map_or((word.as_str(), None), |(flag, value)| (flag, Some(value)));
                let named = |arg: &&Arg| {
                    arg.get_long().is_some_and(|long| flag == format!("--{long}"))
                        || arg.get_short().is_some_and(|short| flag == format!("-{short}"))
                };
                match (command.get_arguments().find(named).filter(|arg| arg.get_action().takes_values()), value) {
                    (Some(arg), Some(value)) => values.push((arg.get_id().as_str(), value)),
                    (arg, _) => open = arg,
                }
            } else if let Some(inner) = command.find_subcommand(word) {
                (command, positionals) = (inner, 0);
            } else {
                positionals += 1;
            }
        }
        let awaited = open.or_else(|| command.get_positionals().nth(positionals));
        Self { command, awaited, flag_is_open: open.is_some(), values }
    }

    fn value(&self, id: &str) -> Option<&str> {
        self.values.iter().rev().find(|(each, _)| *each == id).map(|(_, value)| *value)
    }

    /// The names in the cluster that the argument could be.
    async fn names(&self, arg: &Arg, partial: &str) -> Option<Vec<String>> {
        let kind = match arg.get_id().as_str() {
            "pool" => POOLS,
            "pod" => PODS,
            "namespace" => NAMESPACES,
            _ => return None,
        };
        let (kubeconfig, context) = (self.value("kubeconfig").map(Into::into), self.value("context").map(Into::into));
        let rest = ClusterArgs { kubeconfig, context }.connect().await.ok()?;
        let namespace = if kind == PODS { self.value("namespace").unwrap_or(rest.default_namespace()) } else { "" };
        let prefix = if kind == PODS && partial.starts_with("pod/") { "pod/" } else { "" };
        let objects: Vec<MetaOnly> = rest.list(kind.all(namespace)).await.ok()?;
        let names = objects.iter().filter_map(|object| super::looking::object_name(&object.metadata.name).ok());
        Some(names.map(|name| format!("{prefix}{name}")).collect())
    }
}
