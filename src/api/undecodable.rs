//! An object that the API server stores and Berth cannot decode, as when it was written under a looser schema.

use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Name;
use crate::terminal::harmless;

/// The field's path and the cause can both quote the user's text.
const LONGEST_QUOTE: usize = 200;

/// It displays as the cause and the fix.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Undecodable {
    pub kind: Name,
    pub namespace: Name,
    pub name: Name,
    pub uid: Name,
    /// The pool that it is, or belongs to.
    pub pool: Name,
    pub field: String,
    pub cause: String,
}

pub fn decode<T: DeserializeOwned>(object: &Value) -> Result<T, Box<Undecodable>> {
    serde_path_to_error::deserialize(object).map_err(|error| {
        let text = |pointer| Name::from(object.pointer(pointer).and_then(Value::as_str).unwrap_or_default());
        let quote = |text: String| harmless(&text.chars().take(LONGEST_QUOTE).collect::<String>());
        Box::new(Undecodable {
            kind: text("/kind"),
            namespace: text("/metadata/namespace"),
            name: text("/metadata/name"),
            uid: text("/metadata/uid"),
            pool: text(if object["kind"] == "Pool" { "/metadata/name" } else { "/spec/pool" }),
            field: quote(error.path().to_string()),
            cause: quote(error.inner().to_string()),
        })
    })
}

impl Undecodable {
    pub fn problem(&self) -> String {
        let Self { kind, namespace, name, field, cause, .. } = self;
        let slash = if namespace.is_empty() { "" } else { "/" };
        format!("{kind} {namespace}{slash}{name} cannot be decoded at {field} ({cause})")
    }

    /// What to do, in words that lead up to [`Self::command`].
    pub fn fix(&self) -> &'static str {
        match self.kind.as_str() {
            "Hold" => "delete the ValidatingAdmissionPolicyBinding berth-ledger for a moment, and correct that field",
            _ => "correct that field",
        }
    }

    pub fn command(&self) -> String {
        let mut command = format!("kubectl edit {}s.berth.dev {}", self.kind.to_lowercase(), self.name);
        if !self.namespace.is_empty() {
            command += &format!(" -n {}", self.namespace);
        }
        if self.field.starts_with("status") {
            command += " --subresource=status";
        }
        command
    }
}

impl fmt::Display for Undecodable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {} with `{}`", self.problem(), self.fix(), self.command())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::Claim;

    #[test]
    fn names_the_field_and_quotes_little_and_safely() {
        let status = json!({"pods": [{"name": "p"}, "\u{1b}\u{202e}".repeat(9_000)]});
        let metadata = json!({"namespace": "a", "name": "rig"});
        let claim = json!({"kind": "Claim", "metadata": metadata, "spec": {"pool": "rigs"}, "status": status});
        let found = decode::<Claim>(&claim).unwrap_err();
        assert_eq!((found.field.as_str(), found.pool.as_str()), ("status.pods[1]", "rigs"));
        let text = found.to_string();
        assert!(text.ends_with("`kubectl edit claims.berth.dev rig -n a --subresource=status`"), "{text}");
        assert!(text.len() < 500 && text.is_ascii() && !text.contains(char::is_control), "{text}");
    }
}
