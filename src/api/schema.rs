//! Makes the generated schemas refuse what Berth could not decode or pass on.
//!
//! These are patterns and bounds, not CEL rules. The API server excuses a stored value that an
//! update leaves alone, but before 1.33 a failing rule on the spec also blocks writes to the status.

use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// The API server's own check lets through years, offsets and fractions that no timestamp holds.
const TIMESTAMP: &str = r"^[0-8]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)$";

/// The API server does not hold a number to its `format`, and is lax about times.
pub fn narrow_to_what_decodes(schema: &mut Value) {
    let Value::Object(fields) = schema else { return };
    match fields.get("format").and_then(Value::as_str) {
        Some("int32") => drop(fields.entry("maximum").or_insert(f64::from(i32::MAX).into())),
        Some("date-time") => drop(fields.insert("pattern".into(), TIMESTAMP.into())),
        _ => {}
    }
    // An optional enum lists null, which kubectl's own validation of the definition refuses.
    if let Some(Value::Array(choices)) = fields.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
        fields.remove("nullable");
    }
    fields.values_mut().for_each(narrow_to_what_decodes);
}

/// The schema of a map's values that become variables, which cannot hold a NUL.
pub fn variable_value() -> Value {
    serde_json::json!({"type": "string", "pattern": r"^[^\x00]*$"})
}

/// For `deserialize_with`: a limit that a looser schema let in is as good as the largest.
pub fn saturating<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    Ok(Option::<u64>::deserialize(deserializer)?.map(|limit| u32::try_from(limit).unwrap_or(u32::MAX)))
}

/// The default of counts and weights.
pub fn one() -> u32 {
    1
}
