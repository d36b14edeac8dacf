//! Kubernetes quantities as exact integers.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, Deserialize, Deserializer, Visitor};

const NANOS_PER_UNIT: i128 = 1_000_000_000;
const MAX_NANOS: i128 = i64::MAX as i128 * NANOS_PER_UNIT;
const MAX_TEXT: usize = 256;

/// An amount in billionths, the finest step that Kubernetes keeps. It stops at 2^63 - 1 units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity(i128);

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a quantity; write a number with an optional suffix, such as 2, 500m or 4Gi")]
pub struct NotAQuantity(String);

impl Quantity {
    /// Whole units, rounded up.
    pub fn units(self) -> i64 {
        self.rounded_up(NANOS_PER_UNIT)
    }

    /// Thousandths, rounded up.
    pub fn millis(self) -> i64 {
        self.rounded_up(NANOS_PER_UNIT / 1_000)
    }

    pub fn nanos(self) -> i128 {
        self.0
    }

    pub fn is_whole(self) -> bool {
        self.0 % NANOS_PER_UNIT == 0
    }

    fn rounded_up(self, step: i128) -> i64 {
        let steps = i64::try_from(self.0.unsigned_abs().div_ceil(step.unsigned_abs())).unwrap_or(i64::MAX);
        if self.0 < 0 { -steps } else { steps }
    }
}

impl std::ops::AddAssign for Quantity {
    fn add_assign(&mut self, other: Self) {
        self.0 = (self.0 + other.0).clamp(-MAX_NANOS, MAX_NANOS);
    }
}

impl FromStr for Quantity {
    type Err = NotAQuantity;

    fn from_str(text: &str) -> Result<Self, NotAQuantity> {
        parse(text.trim()).map(Self).ok_or_else(|| NotAQuantity(text.chars().take(64).collect()))
    }
}

fn parse(text: &str) -> Option<i128> {
    if text.is_empty() || text.len() > MAX_TEXT {
        return None;
    }
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (whole, remainder) = split_digits(unsigned);
    let (fraction, suffix) = remainder.strip_prefix('.').map_or(("", remainder), split_digits);
    let (power_of_1024, power_of_10) = scale(suffix)?;

    // Decimal digits, lowest first: `0.000000001Ei` must not lose any on the way.
    let mut digits: Vec<u8> = whole.bytes().chain(fraction.bytes()).rev().map(|digit| digit - b'0').collect();
    for _ in 0..power_of_1024 {
        let mut carry = 0;
        digits.extend([0; 4]);
        for digit in &mut digits {
            carry += u32::from(*digit) * 1024;
            *digit = (carry % 10) as u8;
            carry /= 10;
        }
    }
    let shift = i64::from(power_of_10) + 9 - fraction.len() as i64;
    let (too_fine, kept) = digits.split_at(usize::try_from(-shift).unwrap_or(0).min(digits.len()));
    let nanos = kept
        .iter()
        .rev()
        .fold(0i128, |sum, digit| sum.saturating_mul(10).saturating_add((*digit).into()))
        .saturating_mul(10i128.saturating_pow(shift.clamp(0, 40) as u32))
        .saturating_add(too_fine.iter().any(|digit| *digit != 0).into())
        .min(MAX_NANOS);
    Some(if text.starts_with('-') { -nanos } else { nanos })
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

fn scale(suffix: &str) -> Option<(usize, i32)> {
    if let Some(index) = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|each| *each == suffix) {
        return Some((index + 1, 0));
    }
    if let Some(index) = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].iter().position(|each| *each == suffix) {
        return Some((0, index as i32 * 3 - 9));
    }
    Some((0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?))
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrNumber)
    }
}

struct TextOrNumber;

impl Visitor<'_> for TextOrNumber {
    type Value = Quantity;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a quantity such as 2, \"500m\" or \"4Gi\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Quantity, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Quantity, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Quantity, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Quantity, E> {
        self.visit_str(&format!("{number:e}"))
    }

    fn visit_unit<E: de::Error>(self) -> Result<Quantity, E> {
        Ok(Quantity::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIT: i128 = NANOS_PER_UNIT;

    #[test]
    fn every_spelling_is_exact() {
        for (text, nanos) in [
            ("0", 0),
            ("1.", UNIT),
            (".5", UNIT / 2),
            ("+100m", UNIT / 10),
            ("-2k", -2_000 * UNIT),
            (" 3u ", 3_000),
            ("1.5Gi", (3 << 29) * UNIT),
            ("1E", 10i128.pow(27)),
            ("1E3", 1_000 * UNIT),
            ("12e-2", 120_000_000),
            ("9007199254740993", 9_007_199_254_740_993 * UNIT),
            ("0.000000000000000001Ei", 1_152_921_505),
            ("0.1n", 1),
            ("-0.1n", -1),
            ("1e-2000000000", 1),
            ("0e2000000000", 0),
            ("8Ei", MAX_NANOS),
            ("1e2000000000", MAX_NANOS),
        ] {
            assert_eq!(text.parse(), Ok(Quantity(nanos)), "{text}");
        }
    }

    #[test]
    fn refuses_what_kubernetes_refuses() {
        for text in ["", "1K", "1ki", "1.1.M", "1 Gi", "1e", "1e1.5", "0x10", "1,000", "--1", "１"] {
            assert!(text.parse::<Quantity>().is_err(), "{text}");
        }
    }

    #[test]
    fn json_may_be_a_string_a_number_or_null() {
        let read: Vec<Quantity> = serde_json::from_str(r#"["100m", 0.1, 2, null]"#).unwrap();
        assert_eq!(read.iter().map(|each| each.millis()).collect::<Vec<_>>(), [100, 100, 2_000, 0]);
    }

    #[test]
    fn agrees_with_plain_arithmetic() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5_000 {
            let (whole, thousandths) = (random.i128(0..4_000), random.i128(0..1_000));
            let (suffix, factor) =
                [("", 1), ("k", 1_000), ("Ki", 1 << 10), ("Pi", 1 << 50), ("e5", 100_000)][random.usize(..5)];
            let quantity: Quantity = format!("{whole}.{thousandths:03}{suffix}").parse().unwrap();
            let millis = (whole * 1_000 + thousandths) * factor;
            assert_eq!(quantity.0, millis * 1_000_000);
            assert_eq!(i128::from(quantity.units()), (millis + 999) / 1_000);
        }
    }
}
