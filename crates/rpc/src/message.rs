//! Requests and responses (JSON-RPC 2.0, sections 4 to 6).

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::Error;

pub(crate) const VERSION: &str = "2.0";

/// A call's parameters, by name or by position.
#[derive(Debug)]
pub struct Params {
    text: Option<Box<RawValue>>,
    pub(crate) descriptor: Option<Arc<OwnedFd>>,
}

impl Params {
    /// Reads the parameters as a `T`. Absent parameters read as an empty object.
    ///
    /// # Errors
    ///
    /// [`Error::INVALID_PARAMS`], saying what does not fit.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_str(self.text.as_deref().map_or("{}", RawValue::get))
            .map_err(|error| Error::new(Error::INVALID_PARAMS, format!("bad parameters: {error}")))
    }

    /// The descriptor that came with the request. There is none if the process had no room for it.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.descriptor.as_ref().map(AsFd::as_fd)
    }
}

/// What one frame holds. Its requests are still to be checked, each on its own.
pub(crate) enum Message<'a> {
    Single(&'a RawValue),
    Batch(Vec<&'a RawValue>),
}

impl<'a> Message<'a> {
    pub(crate) fn parse(frame: &'a [u8], batch_limit: usize) -> Result<Self, Error> {
        let not_json =
            |error| Error::new(Error::PARSE, format!("the request is not JSON: {error}"));
        if !frame.starts_with(b"[") {
            return serde_json::from_slice(frame).map(Self::Single).map_err(not_json);
        }
        let batch: Vec<_> = serde_json::from_slice(frame).map_err(not_json)?;
        if batch.is_empty() {
            return Err(Error::new(Error::INVALID_REQUEST, "the batch is empty"));
        }
        if batch.len() > batch_limit {
            let message = format!("the batch is longer than the limit of {batch_limit} requests");
            return Err(Error::new(Error::LIMIT, message));
        }
        Ok(Self::Batch(batch))
    }
}

pub(crate) struct Request<'a> {
    /// The id, which a notification lacks. It is kept as text, so that a number of any size returns
    /// unchanged.
    pub(crate) id: Option<&'a RawValue>,
    pub(crate) method: String,
    pub(crate) params: Params,
}

#[derive(Deserialize)]
struct Members<'a> {
    jsonrpc: Option<Value>,
    method: Option<Value>,
    params: Option<Box<RawValue>>,
    #[serde(borrow, default, deserialize_with = "even_if_null")]
    id: Option<&'a RawValue>,
}

/// A null id asks for a response, where a missing one does not.
fn even_if_null<'de, D: Deserializer<'de>>(id: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(id).map(Some)
}

impl<'a> Request<'a> {
    pub(crate) fn parse(text: &'a RawValue) -> Result<Self, Response<'a>> {
        let invalid = |id: Option<&'a RawValue>, why: &str| {
            Response::new(
                id.unwrap_or(RawValue::NULL),
                Err(Error::new(Error::INVALID_REQUEST, why)),
            )
        };
        if !text.get().starts_with('{') {
            return Err(invalid(None, "a request is a JSON object"));
        }
        let Members { jsonrpc, method, params, id } =
            serde_json::from_str(text.get()).map_err(|error| invalid(None, &error.to_string()))?;
        if id.is_some_and(|id| id.get().starts_with(['{', '[', 't', 'f'])) {
            return Err(invalid(None, r#""id" must be a string, a number or null"#));
        }
        if jsonrpc.is_none_or(|version| version != VERSION) {
            return Err(invalid(id, r#""jsonrpc" must be "2.0""#));
        }
        let Some(Value::String(method)) = method else {
            return Err(invalid(id, r#""method" must be a string"#));
        };
        if params.as_ref().is_some_and(|params| !params.get().starts_with(['{', '['])) {
            return Err(invalid(id, r#""params" must be an object or an array"#));
        }
        Ok(Self { id, method, params: Params { text: params, descriptor: None } })
    }
}

#[derive(Serialize)]
pub(crate) struct Response<'a> {
    jsonrpc: &'static str,
    id: &'a RawValue,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Outcome {
    Result(Value),
    Error(Error),
}

impl<'a> Response<'a> {
    pub(crate) fn new(id: &'a RawValue, result: Result<Value, Error>) -> Self {
        Self { jsonrpc: VERSION, id, outcome: result.map_or_else(Outcome::Error, Outcome::Result) }
    }

    /// An error that belongs to no request.
    pub(crate) fn refusal(error: Error) -> Self {
        Self::new(RawValue::NULL, Err(error))
    }

    /// The response's text, with what goes before and after it on the wire.
    pub(crate) fn between(&self, before: &str, after: &str) -> Vec<u8> {
        let mut bytes = Vec::from(before);
        serde_json::to_writer(&mut bytes, self).expect("JSON values always serialise");
        bytes.extend(after.as_bytes());
        bytes
    }
}
