"""What every gRPC call goes through: admission, reading its request, and errors as statuses."""
