"""What vLLM's and SGLang's HTTP servers share."""
