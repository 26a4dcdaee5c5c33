"""`rounding_report`: runs an autocast beside float32, and finds the matmuls that need float32."""
