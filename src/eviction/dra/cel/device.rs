//! The variable `device`.

use std::collections::{BTreeMap, HashMap};

use cel::ExecutionError;
use cel::common::traits::{Container, Indexer, Iterable, Sizer};
use cel::common::types::{CelBool, CelInt, CelMap, CelMapKey, CelString, MAP_TYPE, Type};
use cel::common::value::{CowVal, Val};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::library::{Amount, Semver};
use crate::Name;
use crate::model::quantity::Quantity;

/// What a ResourceSlice says of a device. It stays JSON, which is small, because few clusters ever ask.
#[derive(PartialEq)]
pub struct Description {
    pub name: Name,
    pub attributes: Option<Box<str>>,
    pub capacity: Option<Box<str>>,
    pub allow_multiple_allocations: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Attribute {
    Int(i64),
    Bool(bool),
    String(String),
    Version(String),
}

#[derive(Deserialize)]
struct Capacity {
    value: Quantity,
}

type Fields = HashMap<CelMapKey<'static>, Box<dyn Val>>;

impl Description {
    pub(super) fn to_value(&self, driver: &str) -> Result<Box<dyn Val>, String> {
        let attributes = Domains::parse(self.attributes.as_deref(), driver, |attribute| {
            Ok(match attribute {
                Attribute::Int(number) => Box::new(CelInt::from(number)),
                Attribute::Bool(truth) => Box::new(CelBool::from(truth)),
                Attribute::String(text) => Box::new(CelString::from(text)),
                Attribute::Version(text) => Box::new(Semver::parse(&text, false)?),
            })
        })?;
        let amount = |Capacity { value }| Ok(Box::new(Amount::from(value)) as Box<dyn Val>);
        let fields: [(&str, Box<dyn Val>); 4] = [
            ("driver", Box::new(CelString::from(driver.to_owned()))),
            ("allowMultipleAllocations", Box::new(CelBool::from(self.allow_multiple_allocations))),
            ("attributes", Box::new(attributes)),
            ("capacity", Box::new(Domains::parse(self.capacity.as_deref(), driver, amount)?)),
        ];
        Ok(Box::new(CelMap::from(Fields::from(fields.map(|(name, value)| (key(name), value))))))
    }
}

fn key(name: &str) -> CelMapKey<'static> {
    CelMapKey::String(name.to_owned().into())
}

/// A map from a domain to its values by name, in which an unknown domain is empty and not an error.
#[derive(Clone, Debug)]
struct Domains(CelMap<'static>);

impl Domains {
    /// A name with no domain has the driver's.
    fn parse<T: DeserializeOwned>(
        json: Option<&str>,
        driver: &str,
        convert: impl Fn(T) -> Result<Box<dyn Val>, String>,
    ) -> Result<Self, String> {
        let listed: BTreeMap<String, T> =
            serde_json::from_str(json.unwrap_or("{}")).map_err(|error| format!("cannot read the device: {error}"))?;
        let mut domains: HashMap<CelMapKey, Fields> = HashMap::new();
        for (name, value) in listed {
            let (domain, name) = name.split_once('/').unwrap_or((driver, &name));
            domains.entry(key(domain)).or_default().insert(key(name), convert(value)?);
        }
        let boxed =
            domains.into_iter().map(|(domain, fields)| (domain, Box::new(CelMap::from(fields)) as Box<dyn Val>));
        Ok(Self(boxed.collect::<Fields>().into()))
    }
}

impl Val for Domains {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        &MAP_TYPE
    }

    fn as_container(&self) -> Option<&dyn Container> {
        Some(&self.0)
    }

    fn as_indexer<'b, 'v>(&'b self) -> Option<&'b (dyn Indexer + 'v)>
    where
        Self: 'v,
    {
        Some(self)
    }

    fn into_indexer<'v>(self: Box<Self>) -> Option<Box<dyn Indexer + 'v>>
    where
        Self: 'v,
    {
        Some(self)
    }

    fn as_iterable<'b, 'v>(&'b self) -> Option<&'b (dyn Iterable + 'v)>
    where
        Self: 'v,
    {
        Some(&self.0)
    }

    fn as_sizer(&self) -> Option<&dyn Sizer> {
        Some(&self.0)
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v>
    where
        Self: 'v,
    {
        Box::new(self.clone())
    }
}

impl Indexer for Domains {
    fn get<'b, 'v>(&'b self, domain: &dyn Val) -> Result<CowVal<'b, 'v>, ExecutionError>
    where
        Self: 'v,
    {
        Indexer::get(&self.0, domain).or_else(|_| Ok(CowVal::owned(CelMap::default())))
    }

    fn steal<'v>(self: Box<Self>, domain: &dyn Val) -> Result<Box<dyn Val + 'v>, ExecutionError>
    where
        Self: 'v,
    {
        Indexer::get(&*self, domain).map(CowVal::into_owned)
    }
}
