//! The error object (JSON-RPC 2.0, section 5.1).

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Why a call failed, as it travels to the caller.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    code: i32,
    message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    data: Option<Box<Value>>,
}

impl Error {
    /// The message is not JSON.
    pub const PARSE: i32 = -32700;
    /// The message is JSON, but no request.
    pub const INVALID_REQUEST: i32 = -32600;
    /// There is no such method.
    pub const METHOD_NOT_FOUND: i32 = -32601;
    /// The parameters do not suit the method.
    pub const INVALID_PARAMS: i32 = -32602;
    /// The server is at fault.
    pub const INTERNAL: i32 = -32603;
    /// The peer passed one of the server's [`Limits`](crate::Limits).
    pub const LIMIT: i32 = -32000;

    /// An error with one of the codes above, or with the application's own.
    pub fn new(code: i32, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), data: None }
    }

    /// The answer to a method that the handler does not have.
    pub fn method_not_found(method: &str) -> Self {
        Self::new(Self::METHOD_NOT_FOUND, format!("there is no method {method:?}"))
    }

    /// Adds detail for programs to read.
    pub fn with_data(self, data: Value) -> Self {
        Self { data: Some(Box::new(data)), ..self }
    }

    /// The error's code.
    pub fn code(&self) -> i32 {
        self.code
    }

    /// The detail given to [`Error::with_data`].
    pub fn data(&self) -> Option<&Value> {
        self.data.as_deref()
    }
}
