//! Which devices will do: kubectl's label selector, with `<`, `<=`, `>` and `>=` on dotted numbers.

use std::cmp::Ordering;
use std::ops::RangeInclusive;
use std::str::FromStr;

const LONGEST: usize = 1_024;
const MOST_REQUIREMENTS: usize = 32;

/// All must hold.
#[derive(Debug, PartialEq)]
pub struct DeviceSelector(pub Vec<Requirement>);

#[derive(Debug, PartialEq)]
pub struct Requirement {
    pub key: String,
    pub test: Test,
    /// It holds for exactly the devices that fail the test, or lack the key.
    pub is_negated: bool,
}

#[derive(Debug, PartialEq)]
pub enum Test {
    Exists,
    In(Vec<String>),
    /// How the device's number may compare to this one.
    Compares(RangeInclusive<Ordering>, Vec<u64>),
}

/// Without its trailing zeros, so that 2 equals 2.0, and 2.10 is above 2.9.
pub fn dotted(text: &str) -> Option<Vec<u64>> {
    let part = |part: &str| part.parse().ok().filter(|_| !part.starts_with('+'));
    let mut parts: Vec<u64> =
        text.strip_prefix(['v', 'V']).unwrap_or(text).split('.').map(part).collect::<Option<_>>()?;
    while parts.pop_if(|last| *last == 0).is_some() {}
    Some(parts)
}

impl FromStr for DeviceSelector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > LONGEST {
            return Err(format!("a selector may have at most {LONGEST} characters"));
        }
        let (mut parser, mut requirements) = (Parser { text, rest: text.trim_start() }, Vec::new());
        while !parser.rest.is_empty() {
            if !requirements.is_empty() && !parser.take(",") {
                return Err(parser.expected("a comma before the next requirement"));
            }
            requirements.push(parser.requirement()?);
        }
        match requirements.len() {
            ..=MOST_REQUIREMENTS => Ok(Self(requirements)),
            _ => Err(format!("a selector may have at most {MOST_REQUIREMENTS} requirements")),
        }
    }
}

struct Parser<'a> {
    text: &'a str,
    /// It starts with no space.
    rest: &'a str,
}

impl Parser<'_> {
    fn requirement(&mut self) -> Result<Requirement, String> {
        let is_absent = self.take("!");
        let key =
            Some(self.word()?).filter(|key| !key.is_empty()).ok_or_else(|| self.expected("an attribute's name"))?;
        if is_absent || self.rest.is_empty() || self.rest.starts_with(',') {
            return Ok(Requirement { key, test: Test::Exists, is_negated: is_absent });
        }
        let operator = ["!=", "==", "=", "<=", "<", ">=", ">", "notin", "in"].into_iter().find(|each| self.take(each));
        let operator = operator.ok_or_else(|| self.expected("one of =, !=, <, <=, >, >=, in and notin"))?;
        let test = match operator {
            "<" => Test::Compares(Ordering::Less..=Ordering::Less, self.number()?),
            "<=" => Test::Compares(Ordering::Less..=Ordering::Equal, self.number()?),
            ">=" => Test::Compares(Ordering::Equal..=Ordering::Greater, self.number()?),
            ">" => Test::Compares(Ordering::Greater..=Ordering::Greater, self.number()?),
            "in" | "notin" => Test::In(self.list()?),
            _ => Test::In(vec![self.word()?]),
        };
        Ok(Requirement { key, test, is_negated: matches!(operator, "!=" | "notin") })
    }

    fn number(&mut self) -> Result<Vec<u64>, String> {
        let mistake = self.expected("a number such as 2 or 2.1");
        dotted(&self.word()?).ok_or(mistake)
    }

    fn list(&mut self) -> Result<Vec<String>, String> {
        if !self.take("(") {
            return Err(self.expected("a list such as (a,b)"));
        }
        let mut values = vec![self.word()?];
        while self.take(",") {
            values.push(self.word()?);
        }
        if self.take(")") { Ok(values) } else { Err(self.expected("a comma or a closing bracket")) }
    }

    /// In quotes it may hold anything but those quotes.
    fn word(&mut self) -> Result<String, String> {
        let (word, rest) = match self.rest.chars().next() {
            Some(quote @ ('"' | '\'')) => {
                self.rest[1..].split_once(quote).ok_or_else(|| self.expected("this quote to be closed"))?
            }
            _ => self.rest.split_at(
                self.rest.find(|c: char| c.is_whitespace() || ",()=!<>".contains(c)).unwrap_or(self.rest.len()),
            ),
        };
        self.rest = rest.trim_start();
        Ok(word.into())
    }

    fn take(&mut self, token: &str) -> bool {
        self.rest.strip_prefix(token).map(|rest| self.rest = rest.trim_start()).is_some()
    }

    fn expected(&self, what: &str) -> String {
        let place = self.text[..self.text.len() - self.rest.len()].chars().count() + 1;
        let near = if self.rest.is_empty() {
            "its end".into()
        } else {
            format!("{:?}", String::from_iter(self.rest.chars().take(20)))
        };
        format!("the selector {:?} is wrong at character {place}, {near}: expected {what}", self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_named_with_its_place() {
        for (text, place, expected) in [
            ("model=x firmware>2", 9, "a comma"),
            ("model=x,", 9, "name"),
            ("=x", 1, "name"),
            ("model x", 7, "one of"),
            ("firmware=>2", 10, "a comma"),
            ("firmware >= new", 13, "a number"),
            ("é in a", 6, "a list"),
            ("a in (b c)", 9, "closing bracket"),
            ("a='b", 3, "quote"),
        ] {
            let error = text.parse::<DeviceSelector>().unwrap_err();
            assert!(error.contains(&format!("character {place},")) && error.contains(expected), "{error}");
        }
        assert!("a,".repeat(600).parse::<DeviceSelector>().unwrap_err().contains("1024 characters"));
        assert!(("a,".repeat(32) + "a").parse::<DeviceSelector>().unwrap_err().contains("32 requirements"));
    }

    #[test]
    fn dotted_numbers_compare_part_by_part() {
        for (selector, passing) in
            [("f>=2.1", "2.1 2.1.0 2.10 v3"), ("f>2.1", "2.10 v3"), ("f<2.1", "2 2.0.9"), ("f<=2", "2")]
        {
            let parsed = selector.parse::<DeviceSelector>().unwrap();
            let Test::Compares(allowed, number) = &parsed.0[0].test else { panic!("{parsed:?}") };
            let passes = |value: &&str| dotted(value).is_some_and(|value| allowed.contains(&value.cmp(number)));
            let values = ["2", "2.0.9", "2.1", "2.1.0", "2.10", "v3", "2.x", ""].into_iter().filter(passes);
            assert_eq!(values.collect::<Vec<_>>().join(" "), passing);
        }
    }

    #[test]
    fn any_text_is_a_selector_or_has_a_mistake_within_it() {
        let (mut random, pieces) =
            (fastrand::Rng::with_seed(1), ["a", "é", "=", "!", "<", ",", "(", ")", " ", "in", "'", "2."]);
        let texts = (0..20_000)
            .map(|_| String::from_iter((0..random.usize(..7)).map(|_| pieces[random.usize(..pieces.len())])));
        let errors: Vec<String> = texts.filter_map(|text| text.parse::<DeviceSelector>().err()).collect();
        assert!((1_000..19_000).contains(&errors.len()) && errors.iter().all(|error| error.contains("at character")));
    }
}
