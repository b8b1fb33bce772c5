//! Problems as JSON-RPC errors.

use rpc::Error;
use serde::Deserialize;
use serde_json::json;

use crate::{ChangeError, Problem, Problems};

/// The error code of a change that was refused. Its data is `{"problems": [...]}`.
const REFUSED: i32 = -32001;

impl From<ChangeError> for Error {
    fn from(error: ChangeError) -> Self {
        match error {
            ChangeError::Invalid(problems) => invalid(problems),
            ChangeError::Refused(problems) => failure(REFUSED, &problems),
        }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        ChangeError::from(problem).into()
    }
}

/// The error for parameters that are wrong in themselves.
pub fn invalid(problems: impl Into<Problems>) -> Error {
    failure(Error::INVALID_PARAMS, &problems.into())
}

fn failure(code: i32, problems: &Problems) -> Error {
    Error::new(code, problems.to_string()).with_data(json!({ "problems": problems }))
}

/// The problems behind an error from one of the daemon's own methods.
pub fn problems(error: &Error) -> Option<Problems> {
    Problems::deserialize(error.data()?.get("problems")?).ok()
}
