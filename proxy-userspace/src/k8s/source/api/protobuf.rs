//! Decodes the API server's protobuf into the types that decode its JSON.
//!
//! The server takes several times as long to write a list in JSON, which would be most of the
//! agent's start-up time.

mod schema;

use jiff::Timestamp;
use serde::de::{
    self, DeserializeOwned, Error as _, IntoDeserializer, Visitor,
    value::{Error, MapDeserializer, SeqDeserializer},
};

use self::schema::Kind;
pub use self::schema::{METADATA_ONLY, OF_LIST, Schema, of};

pub const MAGIC: &[u8] = b"k8s\0";
const NUMBER: u64 = 0;
const BYTES: u64 = 2;

pub fn decode<T: DeserializeOwned>(bytes: &[u8], schema: Schema) -> Result<T, Error> {
    T::deserialize(message(bytes, schema)?)
}

/// The message of a refusal, which is a `Status` in an envelope.
pub fn refusal(bytes: &[u8]) -> Option<&str> {
    const CONTENT: u64 = 2;
    const MESSAGE: u64 = 3;
    let (_, status) = find(bytes.strip_prefix(MAGIC)?, CONTENT).ok()??;
    Some(text(find(status, MESSAGE).ok()??.1))
}

/// What comes before a field's bytes.
pub struct Head {
    pub number: u64,
    /// Of a numeric field.
    value: u64,
    pub length: usize,
}

impl Head {
    /// Two numbers of ten bytes.
    pub const LONGEST: usize = 20;

    /// Returns `None` if it is cut short, or of a type that Kubernetes' lists do not have.
    pub fn take(bytes: &mut &[u8]) -> Option<Self> {
        let tag = take_number(bytes)?;
        let (value, length) = match tag & 7 {
            NUMBER => (take_number(bytes)?, 0),
            BYTES => (0, take_number(bytes)?.try_into().ok()?),
            _ => return None,
        };
        Some(Self {
            number: tag >> 3,
            value,
            length,
        })
    }
}

fn take_number(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = *bytes.split_off_first()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

fn take_field<'a>(bytes: &mut &'a [u8]) -> Result<(Head, &'a [u8]), Error> {
    let field = Head::take(bytes).and_then(|head| Some((bytes.split_off(..head.length)?, head)));
    let (content, head) = field.ok_or_else(|| Error::custom("a field is cut short or unknown"))?;
    Ok((head, content))
}

/// A value as JSON would have it.
enum Value<'a> {
    Text(&'a str),
    Number(i64),
    Flag(bool),
    Time(Timestamp),
    List(Vec<Self>),
    Map(Vec<(&'a str, Self)>),
}

fn message(mut bytes: &[u8], schema: Schema) -> Result<Value<'_>, Error> {
    let mut fields = Vec::with_capacity(schema.len());
    while !bytes.is_empty() {
        let (head, content) = take_field(&mut bytes)?;
        let Some(&(_, name, kind)) = schema.iter().find(|it| it.0 == head.number) else {
            continue;
        };
        // JSON leaves these out.
        if content.is_empty() && matches!(kind, Kind::Text | Kind::Time) {
            continue;
        }
        let known = fields.iter_mut().rfind(|(known, _)| *known == name);
        match (known, value(&head, content, kind)?) {
            (Some((_, Value::List(all))), new) => all.push(new),
            (Some((_, Value::Map(all))), Value::Map(new)) => all.extend(new),
            (_, new) if matches!(kind, Kind::Each(_)) => {
                fields.push((name, Value::List(vec![new])));
            }
            (_, new) => fields.push((name, new)),
        }
    }
    Ok(Value::Map(fields))
}

fn value<'a>(head: &Head, content: &'a [u8], kind: Kind) -> Result<Value<'a>, Error> {
    Ok(match kind {
        Kind::Text => Value::Text(text(content)),
        Kind::Number => Value::Number(head.value.cast_signed()),
        Kind::Flag => Value::Flag(head.value != 0),
        Kind::Time => {
            let seconds = find(content, 1)?.map_or(0, |it| it.0.value.cast_signed());
            Value::Time(Timestamp::from_second(seconds).map_err(Error::custom)?)
        }
        Kind::Entries => {
            let part = |number| Ok::<_, Error>(find(content, number)?.map_or("", |it| text(it.1)));
            Value::Map(vec![(part(1)?, Value::Text(part(2)?))])
        }
        Kind::Message(schema) => message(content, schema)?,
        Kind::Each(kind) => value(head, content, *kind)?,
    })
}

fn find(mut bytes: &[u8], number: u64) -> Result<Option<(Head, &[u8])>, Error> {
    while !bytes.is_empty() {
        let field = take_field(&mut bytes)?;
        if field.0.number == number {
            return Ok(Some(field));
        }
    }
    Ok(None)
}

/// The server stores an annotation that is no UTF-8, and the Service must not be lost for it.
fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap_or("\u{fffd}")
}

impl<'de> de::Deserializer<'de> for Value<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self {
            Self::Text(text) => visitor.visit_borrowed_str(text),
            Self::Number(number) => visitor.visit_i64(number),
            Self::Flag(flag) => visitor.visit_bool(flag),
            Self::Time(time) => visitor.visit_string(time.to_string()),
            Self::List(all) => visitor.visit_seq(SeqDeserializer::new(all.into_iter())),
            Self::Map(all) => visitor.visit_map(MapDeserializer::new(all.into_iter())),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self {
            Self::Text(text) => visitor.visit_enum(text.into_deserializer()),
            other => other.deserialize_any(visitor),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map struct identifier ignored_any
    }
}

impl<'de> IntoDeserializer<'de, Error> for Value<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
