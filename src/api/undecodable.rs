//! An object that the API server stores and Berth cannot decode: it was written under a looser schema, or for a later release.

use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::Name;
use crate::terminal::harmless;

/// The field's path and the cause can both quote the user's text.
const LONGEST_QUOTE: usize = 200;
const UNKNOWN: &str = "this release of Berth does not know that field";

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
    /// The field is sound, for all that this release can tell, but it does not know it.
    #[serde(skip)]
    is_unknown: bool,
}

/// Decodes only if every field of the spec is known. An unknown one may forbid what the others allow.
pub struct Understood<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Understood<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match with_unknown_field(deserializer)? {
            (object, None) => Ok(Self(object)),
            (_, Some(field)) => Err(serde::de::Error::custom(format!("{field}: {UNKNOWN}"))),
        }
    }
}

/// The object, and the first field of its spec that was skipped.
fn with_unknown_field<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    from: D,
) -> Result<(T, Option<String>), D::Error> {
    let mut first = None;
    let object = serde_ignored::deserialize(from, |path| {
        if first.is_none() && is_in_spec(&path) {
            // It writes `?` for each optional value on the way.
            first = Some(path.to_string().replace(".?", ""));
        }
    })?;
    Ok((object, first))
}

fn is_in_spec(path: &serde_ignored::Path) -> bool {
    use serde_ignored::Path::{Map, NewtypeStruct, NewtypeVariant, Root, Seq, Some};
    match path {
        Root => false,
        Map { parent: Root, key } => key == "spec",
        Map { parent, .. }
        | Seq { parent, .. }
        | Some { parent }
        | NewtypeStruct { parent }
        | NewtypeVariant { parent } => is_in_spec(parent),
    }
}

pub fn decode<T: DeserializeOwned>(object: &Value) -> Result<T, Box<Undecodable>> {
    serde_path_to_error::deserialize(object)
        .map_err(|error| Box::new(Undecodable::new(object, &error.path().to_string(), &error.inner().to_string())))
}

/// Why the object is not [`Understood`], if it is not.
pub fn flaw<T: DeserializeOwned>(object: &Value) -> Option<Undecodable> {
    match with_unknown_field::<T, _>(object) {
        Ok((_, field)) => Some(Undecodable { is_unknown: true, ..Undecodable::new(object, &field?, UNKNOWN) }),
        Err(_) => decode::<T>(object).err().map(|flaw| *flaw),
    }
}

impl Undecodable {
    fn new(object: &Value, field: &str, cause: &str) -> Self {
        let text = |pointer| Name::from(object.pointer(pointer).and_then(Value::as_str).unwrap_or_default());
        let quote = |text: &str| harmless(&text.chars().take(LONGEST_QUOTE).collect::<String>());
        Self {
            kind: text("/kind"),
            namespace: text("/metadata/namespace"),
            name: text("/metadata/name"),
            uid: text("/metadata/uid"),
            pool: text(if object["kind"] == "Pool" { "/metadata/name" } else { "/spec/pool" }),
            field: quote(field),
            cause: quote(cause),
            is_unknown: false,
        }
    }

    pub fn problem(&self) -> String {
        let Self { kind, namespace, name, field, cause, .. } = self;
        let slash = if namespace.is_empty() { "" } else { "/" };
        format!("{kind} {namespace}{slash}{name} cannot be decoded at {field} ({cause})")
    }

    /// What to do, in words that lead up to [`Self::command`].
    pub fn fix(&self) -> &'static str {
        match self.kind.as_str() {
            _ if self.is_unknown => "finish upgrading Berth, or remove that field",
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
    use crate::api::{Claim, Pool};

    #[test]
    fn an_unknown_field_counts_at_any_depth_of_the_spec_and_nowhere_else() {
        let pool = |spec| json!({"kind": "Pool", "metadata": {"name": "p", "new": 1}, "spec": spec, "status": {"new": 1}, "new": 1});
        let understood = |pool: &Value| serde_json::from_str::<Understood<Pool>>(&pool.to_string()).is_ok();
        let known = pool(json!({"devices": [{"name": "a", "attributes": {"new": "1"}}], "env": {"new": "1"}}));
        assert!(understood(&known) && flaw::<Pool>(&known).is_none());
        for (spec, field) in [
            (json!({"capacity": 1, "new": {"a": 1}}), "spec.new"),
            (json!({"devices": [{"name": "a"}, {"name": "b", "new": 1}]}), "spec.devices.1.new"),
            (json!({"reset": {"namespace": "a", "podTemplate": "b", "new": 1}}), "spec.reset.new"),
        ] {
            let (pool, fix) = (pool(spec), "finish upgrading Berth, or remove that field");
            let found = flaw::<Pool>(&pool).unwrap();
            assert_eq!((understood(&pool), found.field.as_str(), found.fix()), (false, field, fix));
        }
    }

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
