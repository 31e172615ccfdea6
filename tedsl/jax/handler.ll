; An XLA FFI handler for one kernel. The types are those of xla/ffi/api/c_api.h, as far as they are used.
%Extension = type { i64, i32, ptr, ptr }            ; size, type, next, metadata
%Metadata = type { i64, { i64, ptr, i32, i32 }, i32, i64 } ; size, API version, traits, type of state
%Buffers = type { i64, ptr, i64, ptr, ptr }         ; size, extension, count, types, buffers
%Frame = type { i64, ptr, ptr, ptr, i32, %Buffers, %Buffers } ; size, extension, API, context, stage, arguments, results
%Buffer = type { i64, ptr, i32, ptr }               ; size, extension, dtype, data
%Api = type { i64, ptr, { i64, ptr, i32, i32 }, ptr, ptr } ; ends in XLA_FFI_Error_Create
%NewError = type { i64, ptr, ptr, i32 }             ; size, extension, message, code

define internal void @copy_addresses(ptr %list, ptr %slots, i64 %count) {
entry:
  %field = getelementptr %Buffers, ptr %list, i32 0, i32 4
  %buffers = load ptr, ptr %field
  br label %test
test:
  %k = phi i64 [ 0, %entry ], [ %next, %body ]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %body, label %done
body:
  %place = getelementptr ptr, ptr %buffers, i64 %k
  %buffer = load ptr, ptr %place
  %data.field = getelementptr %Buffer, ptr %buffer, i32 0, i32 3
  %data = load ptr, ptr %data.field
  %slot = getelementptr ptr, ptr %slots, i64 %k
  store ptr %data, ptr %slot
  %next = add i64 %k, 1
  br label %test
done:
  ret void
}

define ptr @tedsl_handler(ptr %frame) {
entry:
  %slots = alloca [$slots x ptr]
  %report = alloca [$report_words x i64]
  %message = alloca [$message_bytes x i8]
  %new = alloca %NewError
  %extension.field = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.field
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %inspect, label %execute
inspect:
  %type.field = getelementptr %Extension, ptr %extension, i32 0, i32 1
  %type = load i32, ptr %type.field
  %asks = icmp eq i32 %type, 1
  br i1 %asks, label %describe, label %execute
describe:                                           ; At registration, XLA asks for the version of the API.
  %metadata.field = getelementptr %Extension, ptr %extension, i32 0, i32 3
  %metadata = load ptr, ptr %metadata.field
  %version = getelementptr %Metadata, ptr %metadata, i32 0, i32 1
  store { i64, ptr, i32, i32 } { i64 24, ptr null, i32 0, i32 1 }, ptr %version
  %traits = getelementptr %Metadata, ptr %metadata, i32 0, i32 2
  store i32 0, ptr %traits
  ret ptr null
execute:
  %arguments = getelementptr %Frame, ptr %frame, i32 0, i32 5
  call void @copy_addresses(ptr %arguments, ptr %slots, i64 $inputs)
  %results = getelementptr %Frame, ptr %frame, i32 0, i32 6
  %result.slots = getelementptr ptr, ptr %slots, i64 $inputs
  call void @copy_addresses(ptr %results, ptr %result.slots, i64 $outputs)
  store [$report_words x i64] zeroinitializer, ptr %report
  %error = getelementptr i64, ptr %report, i64 1
  %kernel = inttoptr i64 $kernel to ptr
  %runtime = inttoptr i64 $runtime to ptr
  %narrow = call i32 %kernel(ptr %slots, ptr %runtime, ptr %error)
  %status = zext i32 %narrow to i64
  %site = load i64, ptr %error
  %either = or i64 %status, %site
  %failed = icmp ne i64 %either, 0
  br i1 %failed, label %fail, label %done
done:
  ret ptr null
fail:
  store i64 %status, ptr %report
  store i8 0, ptr %message
  %explain = inttoptr i64 $explain to ptr
  call void %explain(ptr %report, ptr %message)
  %filled = insertvalue %NewError { i64 28, ptr null, ptr null, i32 3 }, ptr %message, 2 ; 3 is INVALID_ARGUMENT.
  store %NewError %filled, ptr %new
  %api.field = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.field
  %create.field = getelementptr %Api, ptr %api, i32 0, i32 4
  %create = load ptr, ptr %create.field
  %created = call ptr %create(ptr %new)
  ret ptr %created
}
