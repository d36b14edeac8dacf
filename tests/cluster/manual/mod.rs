//! The manual: its guides work as written, and its links lead somewhere.

mod guides;
mod links;

use std::path::{Path, PathBuf};

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The Markdown files in a folder of the repository.
fn pages(folder: &str) -> Vec<PathBuf> {
    let files = std::fs::read_dir(repository().join(folder)).unwrap().map(|entry| entry.unwrap().path());
    let mut pages: Vec<_> = files.filter(|file| file.extension().is_some_and(|ending| ending == "md")).collect();
    pages.sort();
    pages
}

/// A stretch of a page: a fenced block, or the prose between two.
struct Part {
    /// A block's language. `None` for prose.
    language: Option<String>,
    line: usize,
    text: String,
}

fn parts(page: &Path) -> Vec<Part> {
    let mut parts = vec![Part { language: None, line: 1, text: String::new() }];
    for (line, text) in (1..).zip(std::fs::read_to_string(page).unwrap().lines()) {
        let last = parts.last_mut().unwrap();
        match text.trim_start().strip_prefix("```") {
            Some(language) => {
                let language = last.language.is_none().then(|| language.to_owned());
                parts.push(Part { language, line, text: String::new() });
            }
            None => last.text.extend([text, "\n"]),
        }
    }
    assert!(parts.last().unwrap().language.is_none(), "{} ends inside a block", page.display());
    parts
}
