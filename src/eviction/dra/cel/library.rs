//! What Kubernetes adds to CEL for devices: `cel.bind`, quantities and semantic versions.

use std::any::Any;
use std::cmp::Ordering;
use std::sync::LazyLock;

use cel::common::ast::{ComprehensionExpr, Expr, ListExpr, LiteralValue};
use cel::common::functions::Function;
use cel::common::types::{BOOL_TYPE, CelBool, CelDouble, CelInt, CelString, DYN_TYPE, STRING_TYPE, Type};
use cel::common::value::{CowVal, FromVal, StaticVal, Val};
use cel::parser::Macro;
use cel::{DeclarationError, Env, ExecutionError};

use crate::model::quantity::Quantity;

/// Stands in for `==`.
pub const EQUALS: &str = "@equals";
const NANOS: i128 = 1_000_000_000;

/// Every function that may be called, besides operators. Those whose results can dwarf their
/// arguments (`replace`, `join`, `format`) are left out, because the meter could only charge afterwards.
pub const FUNCTIONS: &str = "size contains startsWith endsWith matches bool bytes double dyn int string type uint \
    charAt indexOf lastIndexOf lowerAscii upperAscii split substring trim hasValue value or orValue of none \
    quantity isQuantity sign add sub isInteger asInteger asApproximateFloat isGreaterThan isLessThan compareTo \
    semver isSemver major minor patch";

type Outcome<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;

/// A quantity, in billionths.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount(i128);

/// Without its build metadata, which takes no part in comparisons.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Semver(semver::Version);

macro_rules! opaque_value {
    ($rust:ty, $name:literal) => {
        impl Val for $rust {
            fn get_type(&self) -> &Type {
                Self::cel_type()
            }

            fn cel_type() -> &'static Type {
                static TYPE: LazyLock<Type> = LazyLock::new(|| Type::new_opaque_type($name));
                &TYPE
            }

            fn equals(&self, other: &dyn Val) -> bool {
                other.downcast_ref::<Self>() == Some(self)
            }

            fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
                Box::new(self.clone())
            }

            fn as_any(&self) -> Option<&dyn Any> {
                Some(self)
            }
        }

        impl StaticVal for $rust {}
    };
}

opaque_value!(Amount, "kubernetes.Quantity");
opaque_value!(Semver, "kubernetes.Semver");

impl From<Quantity> for Amount {
    fn from(quantity: Quantity) -> Self {
        Self(quantity.nanos())
    }
}

impl Amount {
    fn parse(text: &str) -> Result<Self, String> {
        let quantity = text.parse::<Quantity>().ok().filter(|_| text.trim() == text);
        quantity.map(Self::from).ok_or_else(|| format!("{text:?} is not a quantity"))
    }

    fn whole(&self) -> Option<i64> {
        (self.0 / NANOS).try_into().ok().filter(|_| self.0 % NANOS == 0)
    }
}

impl Semver {
    /// To `normalize` is to allow a leading `v`, leading zeros and missing parts.
    pub fn parse(text: &str, normalize: bool) -> Result<Self, String> {
        let version = if normalize { normalized(text).parse() } else { text.parse() };
        let version = version.map_err(|error| format!("{text:?} is not a semantic version: {error}"))?;
        Ok(Self(semver::Version { build: semver::BuildMetadata::EMPTY, ..version }))
    }
}

fn normalized(text: &str) -> String {
    let mut parts: Vec<&str> = text.strip_prefix('v').unwrap_or(text).splitn(3, '.').collect();
    for part in &mut parts {
        while let [b'0', b'0'..=b'9', ..] = part.as_bytes() {
            *part = &part[1..];
        }
    }
    parts.resize(3, "0");
    parts.join(".")
}

pub fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    env.add_macro(Macro::receiver("bind", 3, |helper, target, arguments| {
        let in_cel = target.as_ref().is_some_and(|target| target.expr == Expr::Ident("cel".into()));
        let (true, [name, value, body]) = (in_cel, arguments.as_mut_slice()) else { return Ok(None) };
        let Expr::Ident(name) = &name.expr else { return Ok(None) };
        // A loop over nothing, whose accumulator is the variable.
        let binding = ComprehensionExpr {
            iter_range: helper.next_expr(Expr::List(ListExpr::default())),
            iter_var: "@unused".into(),
            iter_var2: None,
            accu_var: name.clone(),
            accu_init: std::mem::take(value),
            loop_cond: helper.next_expr(Expr::Literal(LiteralValue::Boolean(false.into()))),
            loop_step: helper.next_expr(Expr::Ident(name.clone())),
            result: std::mem::take(body),
        };
        Ok(Some(helper.next_expr(Expr::Comprehension(Box::new(binding)))))
    }))?;

    let functions: [(&str, Vec<Type>, Function); 8] = [
        (EQUALS, vec![DYN_TYPE, DYN_TYPE], equals),
        ("quantity", vec![STRING_TYPE], |args| value(amount(&args)?)),
        ("isQuantity", vec![STRING_TYPE], |args| value(CelBool::from(amount(&args).is_ok()))),
        ("sign", vec![DYN_TYPE], |args| value(CelInt::from(nth::<Amount>(&args, 0)?.0.signum() as i64))),
        ("semver", vec![STRING_TYPE], |args| value(version(&args)?)),
        ("semver", vec![STRING_TYPE, BOOL_TYPE], |args| value(version(&args)?)),
        ("isSemver", vec![STRING_TYPE], |args| value(CelBool::from(version(&args).is_ok()))),
        ("isSemver", vec![STRING_TYPE, BOOL_TYPE], |args| value(CelBool::from(version(&args).is_ok()))),
    ];
    for (name, parameters, function) in functions {
        env.add_overload(name, &format!("{name}/{}", parameters.len()), parameters, function)?;
    }
    let methods: [(&str, usize, Function); 11] = [
        ("compareTo", 1, |args| value(CelInt::from(compare(&args)? as i64))),
        ("isGreaterThan", 1, |args| value(CelBool::from(compare(&args)?.is_gt()))),
        ("isLessThan", 1, |args| value(CelBool::from(compare(&args)?.is_lt()))),
        ("add", 1, |args| value(Amount(nth::<Amount>(&args, 0)?.0.saturating_add(operand(&args)?)))),
        ("sub", 1, |args| value(Amount(nth::<Amount>(&args, 0)?.0.saturating_sub(operand(&args)?)))),
        ("isInteger", 0, |args| value(CelBool::from(nth::<Amount>(&args, 0)?.whole().is_some()))),
        ("asInteger", 0, |args| integer(nth::<Amount>(&args, 0)?.whole())),
        ("asApproximateFloat", 0, |args| value(CelDouble::from(nth::<Amount>(&args, 0)?.0 as f64 / NANOS as f64))),
        ("major", 0, |args| integer(nth::<Semver>(&args, 0)?.0.major.try_into().ok())),
        ("minor", 0, |args| integer(nth::<Semver>(&args, 0)?.0.minor.try_into().ok())),
        ("patch", 0, |args| integer(nth::<Semver>(&args, 0)?.0.patch.try_into().ok())),
    ];
    for (name, arity, method) in methods {
        env.add_member_overload(name, name, DYN_TYPE, (0..arity).map(|_| DYN_TYPE).collect(), method)?;
    }
    Ok(())
}

/// In Kubernetes, to compare a version or a quantity with anything else is an error, which `!` leaves one.
fn equals<'b, 'v>(args: Vec<CowVal<'b, 'v>>) -> Outcome<'b, 'v> {
    let [left, right] = args.as_slice() else { return Err(ExecutionError::MissingArgumentOrTarget) };
    if [Amount::cel_type(), Semver::cel_type()].contains(&left.get_type()) && right.get_type().name() != "null_type" {
        return value(CelBool::from(compare(&args)?.is_eq()));
    }
    value(CelBool::from(left.equals(right.as_ref())))
}

fn compare(args: &[CowVal]) -> Result<Ordering, ExecutionError> {
    match nth::<Amount>(args, 0) {
        Ok(amount) => Ok(amount.cmp(nth(args, 1)?)),
        Err(_) => Ok(nth::<Semver>(args, 0)?.cmp(nth(args, 1)?)),
    }
}

fn amount(args: &[CowVal]) -> Result<Amount, ExecutionError> {
    Amount::parse(nth::<CelString>(args, 0)?.inner()).map_err(|error| ExecutionError::function_error("quantity", error))
}

fn version(args: &[CowVal]) -> Result<Semver, ExecutionError> {
    let normalize = nth::<CelBool>(args, 1).is_ok_and(|normalize| *normalize.inner());
    let version = Semver::parse(nth::<CelString>(args, 0)?.inner(), normalize);
    version.map_err(|error| ExecutionError::function_error("semver", error))
}

fn operand(args: &[CowVal]) -> Result<i128, ExecutionError> {
    let whole = nth::<CelInt>(args, 1).map(|whole| i128::from(*whole.inner()) * NANOS);
    whole.or_else(|_| Ok(nth::<Amount>(args, 1)?.0))
}

fn nth<'a, 'v, T: FromVal<'a, 'v> + Val>(args: &'a [CowVal<'_, 'v>], index: usize) -> Result<&'a T, ExecutionError> {
    let argument = args.get(index).ok_or(ExecutionError::MissingArgumentOrTarget)?;
    argument.downcast_ref().ok_or_else(|| ExecutionError::UnexpectedType {
        got: argument.get_type().name().into(),
        want: T::cel_type().name().into(),
    })
}

fn integer<'b, 'v>(number: Option<i64>) -> Outcome<'b, 'v> {
    value(CelInt::from(number.ok_or_else(|| ExecutionError::function_error("int", "the value is no 64-bit integer"))?))
}

fn value<'b, 'v>(value: impl Val + 'v) -> Outcome<'b, 'v> {
    Ok(CowVal::owned(value))
}
